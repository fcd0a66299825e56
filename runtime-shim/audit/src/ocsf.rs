//! Names the numbers that OCSF 1.8 gives to classes, activities and actions.

pub const OCSF_VERSION: &str = "1.8.0";

/// The `activity_name` of a request to the agent that `git sign` gives a sandbox.
pub const SIGNING_ACTIVITY: &str = "Sign";

/// An event's class, and its activity within that class.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct EventType {
    pub class: u32,
    pub activity: u32,
}

const FILE_SYSTEM_ACTIVITY: u32 = 1001;
const PROCESS_ACTIVITY: u32 = 1007;
const NETWORK_ACTIVITY: u32 = 4001;
const HTTP_ACTIVITY: u32 = 4002;
const API_ACTIVITY: u32 = 6003;
/// Every class has this activity for what it has no number for. The event's `activity_name` then names it.
const OTHER: u32 = 99;
/// The activities of the HTTP class, in the order of their numbers, which start at 1.
const HTTP_METHODS: [&str; 9] =
    ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH"];

impl EventType {
    pub const LAUNCH: Self = Self { class: PROCESS_ACTIVITY, activity: 1 };
    pub const TERMINATE: Self = Self { class: PROCESS_ACTIVITY, activity: 2 };
    /// Something was done to the sandbox as a whole. A [`ControlActivity`] says what.
    pub const CONTROL: Self = Self { class: PROCESS_ACTIVITY, activity: OTHER };
    pub const OPEN_CONNECTION: Self = Self { class: NETWORK_ACTIVITY, activity: 1 };
    pub const CLOSE_CONNECTION: Self = Self { class: NETWORK_ACTIVITY, activity: 2 };
    pub const MCP_MESSAGE: Self = Self { class: API_ACTIVITY, activity: OTHER };
    pub const SIGNING: Self = Self { class: API_ACTIVITY, activity: OTHER };

    pub fn of_file(activity: FileActivity) -> Self {
        Self { class: FILE_SYSTEM_ACTIVITY, activity: activity as u32 }
    }

    pub fn of_request(method: &str) -> Self {
        let known = (1..).zip(HTTP_METHODS).find(|(_, known)| *known == method);
        Self { class: HTTP_ACTIVITY, activity: known.map_or(OTHER, |(activity, _)| activity) }
    }

    pub fn is_other(self) -> bool {
        self.activity == OTHER
    }

    pub fn category(self) -> u32 {
        self.class / 1000
    }

    pub fn type_uid(self) -> u32 {
        self.class * 100 + self.activity
    }
}

/// An event's `action_id`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Allowed = 1,
    Denied = 2,
    Observed = 3,
}

impl Action {
    pub(crate) fn severity(self) -> u8 {
        const INFORMATIONAL: u8 = 1;
        const MEDIUM: u8 = 3;
        if self == Self::Denied { MEDIUM } else { INFORMATIONAL }
    }
}

/// The `activity_id` of an event about a file.
#[derive(Clone, Copy)]
pub enum FileActivity {
    Create = 1,
    Read = 2,
    Update = 3,
    Delete = 4,
    Rename = 5,
}

impl FileActivity {
    pub(crate) fn past_tense(self) -> &'static str {
        match self {
            Self::Create => "created",
            Self::Read => "read",
            Self::Update => "changed",
            Self::Delete => "deleted",
            Self::Rename => "renamed",
        }
    }
}

/// A file's `type_id`.
#[derive(Clone, Copy)]
pub enum FileType {
    Regular = 1,
    Folder = 2,
    LocalSocket = 5,
    NamedPipe = 6,
    SymbolicLink = 7,
}

/// A connection's `direction_id`.
#[derive(Clone, Copy)]
pub enum Direction {
    Inbound = 1,
    Outbound = 2,
}

/// The `type_id` of a file or a device whose type is not given.
pub const UNKNOWN_TYPE: u8 = 0;

/// What was done to the sandbox as a whole, or to a request that waits for approval.
#[derive(Clone, Copy)]
pub enum ControlActivity {
    /// A limit or a rule on system calls has acted.
    Restrain,
    /// Some programs or changes of files cannot be recorded.
    Gap,
    /// The sandbox has gained a label.
    Label,
    Pause,
    Resume,
    Kill,
    Reload,
    Ask,
    Withdraw,
    Approve,
    Reject,
    Exec,
    Snapshot,
    Rollback,
    Fork,
}

impl ControlActivity {
    /// Returns the event's `activity_name`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Restrain => "Restrain",
            Self::Gap => "Gap",
            Self::Label => "Label",
            Self::Pause => "Pause",
            Self::Resume => "Resume",
            Self::Kill => "Kill",
            Self::Reload => "Reload",
            Self::Ask => "Ask",
            Self::Withdraw => "Withdraw",
            Self::Approve => "Approve",
            Self::Reject => "Reject",
            Self::Exec => "Exec",
            Self::Snapshot => "Snapshot",
            Self::Rollback => "Rollback",
            Self::Fork => "Fork",
        }
    }
}
