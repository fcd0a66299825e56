//! Parses the fields of a record that a report uses, and says what kind of event it is.
//!
//! A field that is missing reads as empty, so the records of every release parse.

use aee_audit::{Action, ControlActivity, SIGNING_ACTIVITY};
use serde::{Deserialize, Serialize};

const FILE_SYSTEM_ACTIVITY: u32 = 1001;
const PROCESS_ACTIVITY: u32 = 1007;
const NETWORK_ACTIVITY: u32 = 4001;
const HTTP_ACTIVITY: u32 = 4002;
const API_ACTIVITY: u32 = 6003;

const PROCESS_LAUNCH: u32 = 1;
const PROCESS_TERMINATE: u32 = 2;
const FILE_CREATE: u32 = 1;
const FILE_UPDATE: u32 = 3;
const FILE_DELETE: u32 = 4;
const FILE_RENAME: u32 = 5;
const NETWORK_OPEN: u32 = 1;
const NETWORK_CLOSE: u32 = 2;
const OTHER_ACTIVITY: u32 = 99;

const DIRECTION_INBOUND: u8 = 1;
const TYPE_FOLDER: u8 = 2;
const TYPE_LINK: u8 = 7;

/// What a record is about. It follows from the record's numbers and names, and never from its message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Launch,
    Exit,
    ProgramStart,
    ProgramEnd,
    File(FileEvent),
    Connection,
    InboundConnection,
    ConnectionEnd,
    /// A rule allowed one operation of an inspected request.
    Request,
    Response,
    McpRequest,
    /// An MCP server listed a tool or a prompt that its first list did not have.
    NewDefinition,
    /// The sandbox got a signature for git.
    Signature,
    /// The sandbox gained a label.
    Label,
    Denial,
    Ask,
    Answer(Answer),
    Order(OrderKind),
    /// A later release wrote it.
    Unknown,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FileEvent {
    Create,
    Update,
    Delete,
    Rename,
}

/// What became of a request that waited for approval.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Approved,
    Rejected,
    Withdrawn,
    Unanswered,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OrderKind {
    Exec,
    Snapshot,
    Rollback,
    Fork,
    /// The shim ended a command, at its timeout or for a fault of its client.
    Interruption,
    /// Any other, such as a pause or a reload.
    Steering,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FileType {
    #[default]
    File,
    Folder,
    Link,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Record {
    class_uid: u32,
    activity_id: u32,
    action_id: u8,
    pub activity_name: String,
    /// Milliseconds since 1970.
    pub time: u64,
    pub message: String,
    pub exit_code: Option<i64>,
    pub metadata: Metadata,
    pub process: Process,
    pub actor: Actor,
    pub file: File,
    pub file_result: File,
    pub dst_endpoint: Endpoint,
    connection_info: ConnectionInfo,
    http_request: HttpRequest,
    pub http_response: HttpResponse,
    pub traffic: Option<Traffic>,
    unmapped: Unmapped,
}

impl Record {
    /// Returns `None` if the line is not a record.
    pub fn parse(line: &[u8]) -> Option<Self> {
        // Serde would also fill a struct from an array.
        let object = Some(line).filter(|line| line.starts_with(b"{"))?;
        serde_json::from_slice(object).ok().filter(|record: &Self| record.class_uid != 0)
    }

    pub fn aee(&self) -> &AeeFields {
        &self.unmapped.aee
    }

    pub fn is_denied(&self) -> bool {
        self.action_id == Action::Denied as u8
    }

    pub fn event(&self) -> Event {
        let is_allowed = self.action_id == Action::Allowed as u8;
        let is_program = self.aee().kind == "program";
        match (self.class_uid, self.activity_id) {
            (PROCESS_ACTIVITY, OTHER_ACTIVITY) => self.control_event(),
            _ if self.is_denied() => Event::Denial,
            (PROCESS_ACTIVITY, PROCESS_LAUNCH) if is_program => Event::ProgramStart,
            (PROCESS_ACTIVITY, PROCESS_TERMINATE) if is_program => Event::ProgramEnd,
            (PROCESS_ACTIVITY, PROCESS_LAUNCH) if self.aee().kind.is_empty() => Event::Launch,
            (PROCESS_ACTIVITY, PROCESS_TERMINATE) if self.aee().kind.is_empty() => Event::Exit,
            (FILE_SYSTEM_ACTIVITY, FILE_CREATE) => Event::File(FileEvent::Create),
            (FILE_SYSTEM_ACTIVITY, FILE_UPDATE) => Event::File(FileEvent::Update),
            (FILE_SYSTEM_ACTIVITY, FILE_DELETE) => Event::File(FileEvent::Delete),
            (FILE_SYSTEM_ACTIVITY, FILE_RENAME) => Event::File(FileEvent::Rename),
            (NETWORK_ACTIVITY, NETWORK_OPEN) if self.is_inbound() => Event::InboundConnection,
            (NETWORK_ACTIVITY, NETWORK_OPEN) => Event::Connection,
            (NETWORK_ACTIVITY, NETWORK_CLOSE) => Event::ConnectionEnd,
            (HTTP_ACTIVITY, _) if is_allowed => Event::Request,
            (HTTP_ACTIVITY, _) => Event::Response,
            (API_ACTIVITY, _) if is_allowed && self.activity_name == SIGNING_ACTIVITY => Event::Signature,
            (API_ACTIVITY, _) if is_allowed => Event::McpRequest,
            (API_ACTIVITY, _) if self.activity_name == "MCP" => Event::NewDefinition,
            _ => Event::Unknown,
        }
    }

    fn control_event(&self) -> Event {
        match self.activity_name.as_str() {
            name if name == ControlActivity::Restrain.name() && self.is_denied() => Event::Denial,
            name if name == ControlActivity::Restrain.name() => Event::Order(OrderKind::Interruption),
            name if name == ControlActivity::Ask.name() => Event::Ask,
            name if name == ControlActivity::Approve.name() => Event::Answer(Answer::Approved),
            name if name == ControlActivity::Reject.name() => Event::Answer(Answer::Rejected),
            name if name == ControlActivity::Withdraw.name() => Event::Answer(Answer::Withdrawn),
            name if name == ControlActivity::Label.name() => Event::Label,
            "" if self.is_denied() => Event::Denial,
            "Exec" => Event::Order(OrderKind::Exec),
            "Snapshot" => Event::Order(OrderKind::Snapshot),
            "Rollback" => Event::Order(OrderKind::Rollback),
            "Fork" => Event::Order(OrderKind::Fork),
            _ => Event::Order(OrderKind::Steering),
        }
    }

    pub fn is_inbound(&self) -> bool {
        self.connection_info.direction_id == DIRECTION_INBOUND
    }

    /// Returns a request's method and URL.
    pub fn request_line(&self) -> String {
        let HttpRequest { http_method, url } = &self.http_request;
        format!("{} {}", http_method.as_ref().unwrap_or(&self.activity_name), url.url_string)
    }

    pub fn url(&self) -> &str {
        &self.http_request.url.url_string
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    /// The run's ID, which the releases before the chain did not write.
    pub correlation_uid: Option<String>,
    pub sequence: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Process {
    pub pid: Option<i64>,
    pub uid: Option<String>,
    pub name: String,
    pub cmd_line: String,
    pub file: File,
    pub parent_process: Option<ProcessReference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ProcessReference {
    pub uid: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Actor {
    pub process: ProcessReference,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct File {
    pub path: String,
    type_id: u8,
}

impl File {
    pub fn file_type(&self) -> FileType {
        match self.type_id {
            TYPE_FOLDER => FileType::Folder,
            TYPE_LINK => FileType::Link,
            _ => FileType::File,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Endpoint {
    hostname: Option<String>,
    ip: Option<String>,
    port: u16,
}

impl Endpoint {
    /// Returns `HOST:PORT`.
    pub fn address(&self) -> String {
        let host = self.hostname.as_deref().or(self.ip.as_deref()).unwrap_or("?");
        if host.contains(':') { format!("[{host}]:{}", self.port) } else { format!("{host}:{}", self.port) }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConnectionInfo {
    direction_id: u8,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct HttpRequest {
    http_method: Option<String>,
    url: Url,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Url {
    url_string: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct HttpResponse {
    pub code: Option<u16>,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Traffic {
    pub bytes_out: u64,
    pub bytes_in: u64,
}

impl Traffic {
    /// Adds `more` to `total`, which stays `None` until some record has given a count.
    pub fn add(total: &mut Option<Self>, more: Option<Self>) {
        if let Some(more) = more {
            let total = total.get_or_insert_default();
            total.bytes_out = total.bytes_out.saturating_add(more.bytes_out);
            total.bytes_in = total.bytes_in.saturating_add(more.bytes_in);
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Unmapped {
    aee: AeeFields,
}

/// The object `unmapped.aee`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AeeFields {
    kind: String,
    pub request: String,
    pub rule: String,
    pub because: Option<String>,
    pub sandbox: Option<String>,
    pub workspace: Option<String>,
    pub traced: bool,
    pub copy_on_write: Vec<String>,
    pub directories: Directories,
    pub policy_hash: Option<String>,
    pub secret: Option<String>,
    pub label: String,
    pub id: Option<u64>,
    pub by: Option<Caller>,
    pub model: Option<String>,
    pub tokens: Option<Tokens>,
    pub tool_calls: Vec<String>,
    pub pushed: Vec<PushedRef>,
    pub lost: u64,
    pub omitted: u64,
    pub rotated: bool,
    pub hash: Option<String>,
}

/// The sandbox's own directories, and the host's paths that show through beneath them.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Directories {
    pub private: Vec<String>,
    pub cache: Vec<String>,
    pub host: Vec<String>,
}

/// Who gave an order on the control socket.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Caller {
    pub uid: Option<u32>,
    pub user: Option<String>,
    pub pid: Option<i64>,
    pub program: Option<String>,
}

#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Tokens {
    pub input: u64,
    pub output: u64,
    pub cached: u64,
}

impl Tokens {
    pub fn add(&mut self, more: Self) {
        self.input = self.input.saturating_add(more.input);
        self.output = self.output.saturating_add(more.output);
        self.cached = self.cached.saturating_add(more.cached);
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct PushedRef {
    #[serde(rename = "ref")]
    pub name: String,
    pub old: String,
    pub new: String,
}
