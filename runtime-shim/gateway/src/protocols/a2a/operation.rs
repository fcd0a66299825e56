//! Maps A2A's methods and paths to operations, and finds the webhook that a request may hold.

use serde_json::{Map, Value};

use crate::inspect::Connection;
use crate::inspect::operation::Operation;
use crate::json;
use crate::refusal::Malformed;

/// These keys are in lower case and without `_`. A request with any other could be another binding's.
const KNOWN_KEYS: &str = "authentication config configid configuration id message metadata name parent pushnotificationconfig \
                    request taskid tenant token url";

#[derive(Clone, Copy, PartialEq)]
pub enum A2aOperation {
    Send,
    Read,
    /// Rules call this `read` too.
    ReadExtendedCard,
    Cancel,
    Webhook,
}

impl A2aOperation {
    pub fn from_method(method: &str) -> Option<Self> {
        Some(match method {
            "SendMessage" | "SendStreamingMessage" | "message/send" | "message/stream" => Self::Send,
            "GetTask" | "ListTasks" | "SubscribeToTask" | "tasks/get" | "tasks/list"
            | "tasks/resubscribe" => Self::Read,
            "GetExtendedAgentCard" | "agent/getAuthenticatedExtendedCard" => Self::ReadExtendedCard,
            "CancelTask" | "tasks/cancel" => Self::Cancel,
            "ListTaskPushNotificationConfigs" => Self::Webhook,
            _ => {
                let new = method
                    .strip_suffix("TaskPushNotificationConfig")
                    .filter(|verb| ["Create", "Get", "Delete"].contains(verb));
                let old = method.strip_prefix("tasks/pushNotificationConfig/");
                new.or(old.filter(|verb| ["set", "get", "list", "delete"].contains(verb)))
                    .map(|_| Self::Webhook)?
            }
        })
    }

    /// Returns the operation, and how many of the path's last names spell it. `names` are in lower case.
    pub fn from_rest_path(method: &str, names: &[&str]) -> Option<(Self, usize)> {
        Some(match (method, names) {
            ("GET" | "DELETE", [.., "tasks", _, "pushnotificationconfigs", _]) => (Self::Webhook, 4),
            ("GET" | "POST", [.., "tasks", _, "pushnotificationconfigs"]) => (Self::Webhook, 3),
            ("POST", [.., "message:send" | "message:stream"]) => (Self::Send, 1),
            (_, [.., "tasks", task]) if task.ends_with(":cancel") && ["GET", "POST"].contains(&method) => {
                (Self::Cancel, 2)
            }
            ("POST", [.., "tasks", task]) if task.ends_with(":subscribe") => (Self::Read, 2),
            ("GET", [.., "tasks", _]) => (Self::Read, 2),
            ("GET", [.., "tasks"]) => (Self::Read, 1),
            ("GET", [.., "extendedagentcard"] | [.., "v1", "card"]) => (Self::ReadExtendedCard, 1),
            _ => return None,
        })
    }

    /// Lets `locked` rules allow these operations, unless they fetch a card that no file pins.
    pub fn with_locks(self, connection: &Connection, operations: Vec<Operation>) -> Vec<Operation> {
        if self == Self::ReadExtendedCard {
            operations
        } else {
            super::card::add_locks(connection, operations)
        }
    }

    /// Returns the operations to decide: this one, and `webhook` too for a request that sets one.
    pub fn operations(
        self,
        agent: &Operation,
        params: Map<String, Value>,
        is_rest: bool,
    ) -> Result<Vec<Operation>, Malformed> {
        let keys: Vec<_> = params.keys().map(|key| json::normalized_key(key)).collect();
        let is_known = |key: &&String| KNOWN_KEYS.split(' ').any(|known| known == json::normalized_key(key));
        if let Some(other) = params.keys().find(|key| is_rest && !is_known(key)) {
            return Err(Malformed::new(format!(
                "it has the key {}, which A2A does not",
                json::quote_excerpt(other)
            )));
        } else if keys.iter().collect::<std::collections::HashSet<_>>().len() < keys.len() {
            return Err(Malformed::new("it spells one key in two ways"));
        }
        let mut urls = Vec::new();
        let mut sets_hook = false;
        for (key, value) in keys.iter().zip(params.values()).filter(|(_, value)| !value.is_null()) {
            match key.as_str() {
                "message" | "request" | "metadata" | "configuration" if !value.is_object() => {
                    return Err(Malformed::new(format!("its `{key}` has the wrong type")));
                }
                "message" | "request" | "metadata" => {}
                _ => sets_hook |= find_webhook(key, value, &mut urls),
            }
        }
        if self == Self::Send && !keys.iter().any(|key| key == "message" || key == "request") {
            return Err(Malformed::new("it has no `message`"));
        }
        let mut values = match urls.as_slice() {
            [] => Map::new(),
            [Value::String(url)] => Map::from_iter([("url".to_owned(), url.as_str().into())]),
            _ => return Err(Malformed::new("its webhook needs one `url`, which is a string")),
        };
        let also = (self != Self::Webhook && (sets_hook || !values.is_empty())).then_some(Self::Webhook);
        values.insert("args".to_owned(), params.into());
        let to_operation = |operation: Self| Operation {
            verb: operation.name().to_owned(),
            values: values.clone(),
            ..agent.clone()
        };
        Ok([self].into_iter().chain(also).map(to_operation).collect())
    }

    fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Read | Self::ReadExtendedCard => "read",
            Self::Cancel => "cancel",
            Self::Webhook => "webhook",
        }
    }
}

/// Gathers each URL at any depth, and returns whether there is a webhook's configuration. The versions of A2A
/// nest it differently.
fn find_webhook<'a>(key: &str, value: &'a Value, urls: &mut Vec<&'a Value>) -> bool {
    if key == "url" {
        urls.push(value);
    }
    let inner: Vec<_> = match value {
        Value::Object(members) => {
            members.iter().map(|(key, inner)| (json::normalized_key(key), inner)).collect()
        }
        Value::Array(items) => items.iter().map(|item| (String::new(), item)).collect(),
        _ => Vec::new(),
    };
    let present = inner.into_iter().filter(|(_, inner)| !inner.is_null());
    present
        .fold(key.contains("pushnotification"), |found, (key, inner)| find_webhook(&key, inner, urls) | found)
}
