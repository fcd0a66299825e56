//! Reads a record that is in a log, of this release or an earlier one.

use serde_json::Value;

use crate::ocsf::{Action, ControlActivity, EventType};

/// What a record is about. It follows from the record's numbers, and never from its message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RecordKind {
    /// A rule allowed a connection or a request.
    Allowed,
    /// Someone approved a request that was waiting.
    Approved,
    Denied,
    /// A request began to wait for approval.
    Asked,
    /// The command started or ended.
    Command,
    Other,
}

/// One record. A field that is missing or mistyped reads as empty.
pub struct StoredRecord(Value);

impl StoredRecord {
    /// Returns `None` if the line is not a JSON object.
    pub fn parse(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(line).ok().filter(Value::is_object).map(Self)
    }

    pub fn json(&self) -> &Value {
        &self.0
    }

    pub fn kind(&self) -> RecordKind {
        let is_of = |event: EventType| self.number("/type_uid") == Some(event.type_uid().into());
        let has = |action: Action| self.number("/action_id") == Some(action as u64);
        if has(Action::Allowed) {
            if is_of(EventType::CONTROL) { RecordKind::Approved } else { RecordKind::Allowed }
        } else if has(Action::Denied) {
            RecordKind::Denied
        } else if self.text("/activity_name") == ControlActivity::Ask.name() {
            RecordKind::Asked
        } else if is_of(EventType::LAUNCH) || is_of(EventType::TERMINATE) {
            RecordKind::Command
        } else {
            RecordKind::Other
        }
    }

    /// Returns when it was written, in milliseconds since 1970.
    pub fn time(&self) -> Option<i64> {
        self.0.get("time")?.as_i64()
    }

    pub fn message(&self) -> &str {
        self.text("/message")
    }

    pub fn request(&self) -> &str {
        self.text("/unmapped/aee/request")
    }

    pub fn rule(&self) -> &str {
        self.text("/unmapped/aee/rule")
    }

    pub fn sandbox(&self) -> &str {
        self.text("/unmapped/aee/sandbox")
    }

    pub fn exit_code(&self) -> Option<u64> {
        self.number("/exit_code")
    }

    /// Returns how many records before this one were only counted.
    pub fn omitted(&self) -> Option<u64> {
        self.number("/unmapped/aee/omitted")
    }

    fn text(&self, pointer: &str) -> &str {
        self.0.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    fn number(&self, pointer: &str) -> Option<u64> {
        self.0.pointer(pointer)?.as_u64()
    }
}
