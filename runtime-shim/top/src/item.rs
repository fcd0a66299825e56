//! Defines what can be selected, what identifies it, and what each answer to it sends.

use aee_control::{ApprovalScope, RecentDenial, Request, Status, Waiting};

/// One entry of the list, with the sandbox that it belongs to.
#[derive(Clone, Copy)]
pub struct Item<'a> {
    pub sandbox: &'a Status,
    pub kind: ItemKind<'a>,
}

#[derive(Clone, Copy)]
pub enum ItemKind<'a> {
    Sandbox,
    Waiting(&'a Waiting),
    Denial(&'a RecentDenial),
}

/// Identifies an item from one status to the next. An item whose statement changes is another item.
#[derive(Clone, PartialEq)]
pub struct ItemKey {
    pub sandbox: String,
    /// The supervisor's process ID, which tells apart two sandboxes that have a name in turn.
    pid: Option<u32>,
    id: Option<u64>,
    request: Option<String>,
    statement: Option<String>,
}

/// What the user says to a request.
#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Once,
    Run,
    Save,
    Deny,
}

impl Answer {
    pub const ALL: [Self; 4] = [Self::Once, Self::Run, Self::Save, Self::Deny];

    pub fn key(self) -> char {
        match self {
            Self::Once => 'o',
            Self::Run => 'r',
            Self::Save => 's',
            Self::Deny => 'd',
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Once => "once",
            Self::Run => "this run",
            Self::Save => "save",
            Self::Deny => "deny",
        }
    }
}

impl<'a> Item<'a> {
    /// Returns the sandbox itself, its waiting requests and its denials.
    pub fn all_of(sandbox: &'a Status) -> impl Iterator<Item = Self> {
        let waiting = sandbox.waiting.iter().map(ItemKind::Waiting);
        let denials = sandbox.denials.iter().map(ItemKind::Denial);
        [ItemKind::Sandbox].into_iter().chain(waiting).chain(denials).map(move |kind| Self { sandbox, kind })
    }

    pub fn key(&self) -> ItemKey {
        let (id, request) = match self.kind {
            ItemKind::Sandbox => (None, None),
            ItemKind::Waiting(waiting) => (Some(waiting.id), Some(waiting.request.clone())),
            ItemKind::Denial(denial) => (None, Some(denial.request.clone())),
        };
        ItemKey {
            sandbox: self.sandbox.name.clone(),
            pid: request.is_some().then_some(self.sandbox.pid),
            id,
            request,
            statement: self.statement().map(str::to_owned),
        }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.kind, ItemKind::Waiting(_))
    }

    /// Returns the statement that `r` and `s` add.
    pub fn statement(&self) -> Option<&'a str> {
        match self.kind {
            ItemKind::Sandbox => None,
            ItemKind::Waiting(waiting) => waiting.would_allow.as_deref(),
            ItemKind::Denial(denial) => denial.would_allow.as_deref(),
        }
    }

    /// Returns what to send for `answer`, or `None` if the item does not take it. Nothing is saved unless
    /// there is a statement to show first.
    pub fn request(&self, answer: Answer) -> Option<Request> {
        match self.kind {
            ItemKind::Sandbox => None,
            ItemKind::Waiting(&Waiting { id, .. }) => match answer {
                Answer::Once => Some(Request::Approve { id, scope: ApprovalScope::Once }),
                Answer::Run => Some(Request::Approve { id, scope: ApprovalScope::Run }),
                Answer::Save => {
                    self.statement().map(|_| Request::Approve { id, scope: ApprovalScope::Saved })
                }
                Answer::Deny => Some(Request::Reject { id }),
            },
            ItemKind::Denial(_) => match answer {
                Answer::Once | Answer::Deny => None,
                Answer::Run | Answer::Save => {
                    Some(Request::Allow { rule: self.statement()?.to_owned(), save: answer == Answer::Save })
                }
            },
        }
    }
}
