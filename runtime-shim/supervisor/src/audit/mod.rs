//! What goes in the audit log: one OCSF 1.8 event for each thing that happens.

mod allowance;
mod record;
mod stream;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::OnceLock;

use aee_gateway::Judged;
use aee_plan::{Dial, Origin, Protocol, Quota, quote};
use serde::Serialize;
use serde_json::{Value, json};

use self::record::{Extra, Kind};
pub use self::record::{Log, policy_hash};

/// An activity that its class has no number for.
const OTHER: u32 = 99;

#[derive(Clone, Copy)]
pub enum Action {
    Allowed = 1,
    Denied = 2,
    Observed = 3,
}

/// What every event says.
pub struct Decision<'a> {
    pub action: Action,
    pub request: String,
    pub rule: Option<&'a Origin>,
    pub message: &'a str,
}

pub struct Audit {
    pub log: Option<Log>,
    command: Vec<String>,
    init: OnceLock<i32>,
}

impl Audit {
    pub fn new(log: Option<Log>, command: &[std::ffi::OsString]) -> Self {
        let command = command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
        Self { log, command, init: OnceLock::new() }
    }

    pub fn launch(&self, init: i32) -> bool {
        self.init.get_or_init(|| init);
        self.process(1, None, "launched", None)
    }

    pub fn exit(&self, status: u8, limit: Option<(Quota, &Origin)>) -> bool {
        let reached = limit.map(|(quota, _)| format!("reached its {} limit", quota.resource.name()));
        self.process(2, Some(status), reached.as_deref().unwrap_or("ended"), limit.map(|(_, origin)| origin))
    }

    /// Something was done to the sandbox as a whole, as by a limit.
    pub fn restraint(&self, decision: &Decision<'_>) -> bool {
        self.act("Restrain", decision, Extra::default())
    }

    /// An order over the control socket, or a request that waits for one, with its ID.
    pub fn control(&self, activity: &str, decision: &Decision<'_>, id: Option<u64>) -> bool {
        self.act(activity, decision, Extra { id, ..Extra::default() })
    }

    /// The record and all after it have the new hash. If it cannot be written, none has.
    pub fn reload(&self, decision: &Decision<'_>, policy_hash: &str) -> bool {
        self.act("Reload", decision, Extra { new_policy: Some(policy_hash), ..Extra::default() })
    }

    fn act(&self, activity: &str, decision: &Decision<'_>, extra: Extra<'_>) -> bool {
        let fields = || json!({ "activity_name": activity, "actor": actor(), "device": device(), "process": self.sandbox() });
        self.log
            .as_ref()
            .is_none_or(|log| log.write(Kind(1007, OTHER), decision, &without_nulls(fields()), extra))
    }

    fn sandbox(&self) -> Value {
        json!({ "pid": self.init.get(), "name": self.name(), "cmd_line": self.command.join(" ") })
    }

    fn name(&self) -> &str {
        self.command.first().map_or("", String::as_str)
    }

    fn process(&self, activity: u32, status: Option<u8>, message: &str, rule: Option<&Origin>) -> bool {
        let decision = Decision {
            action: Action::Observed,
            request: format!("exec {}", quote(self.name())),
            rule,
            message,
        };
        self.write(
            1007,
            activity,
            &decision,
            || json!({ "actor": actor(), "device": device(), "process": self.sandbox(), "exit_code": status }),
        )
    }

    // This and the next are on the path of every request, so they build no `Value`.
    pub fn outbound(&self, decision: &Decision<'_>, dial: Dial<'_>) -> bool {
        let fields = Connection { dst_endpoint: dial.into(), connection_info: Way::new(dial.protocol, 2) };
        self.log.as_ref().is_none_or(|log| log.write(Kind(4001, 1), decision, &fields, Extra::default()))
    }

    pub fn request(
        &self,
        decision: &Decision<'_>,
        Judged { dial, method, url, secret, .. }: Judged<'_>,
    ) -> bool {
        const METHODS: [&str; 9] =
            ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH"];
        let known = (1..).zip(METHODS).find(|(_, known)| *known == method);
        let http_request = Request { http_method: known.map(|_| method), url: Url { url_string: url } };
        let fields = Http { activity_name: method, dst_endpoint: dial.into(), http_request };
        let extra =
            Extra { secret, program: dial.caller.map(|caller| &*caller.executable), ..Extra::default() };
        let kind = Kind(4002, known.map_or(OTHER, |(activity, _)| activity));
        self.log.as_ref().is_none_or(|log| log.write(kind, decision, &fields, extra))
    }

    /// To or from the MCP server that is the command.
    pub fn message(&self, decision: &Decision<'_>, server: &str) -> bool {
        self.write(6003, OTHER, decision, || {
            json!({
                "activity_name": "MCP",
                "actor": actor(),
                "api": { "operation": decision.request, "service": { "name": server } },
                "src_endpoint": { "name": "stdio" },
            })
        })
    }

    pub fn inbound(&self, decision: &Decision<'_>, peer: SocketAddr, port: u16) -> bool {
        self.write(4001, 1, decision, || {
            json!({
                "src_endpoint": { "ip": peer.ip(), "port": peer.port() },
                "dst_endpoint": { "hostname": "localhost", "port": port },
                "connection_info": Way::new(Protocol::Tcp, 1),
            })
        })
    }

    /// `activity` is 1 for a file that was created, 2 for one that was read, and 3 for one that was changed.
    pub fn file(&self, decision: &Decision<'_>, activity: u32, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let file = || json!({ "name": name, "path": path.to_string_lossy(), "type_id": 0 });
        self.write(
            1001,
            activity,
            decision,
            || json!({ "actor": actor(), "device": device(), "file": file() }),
        )
    }

    /// Returns false if there is a log and the event is not in it.
    fn write(
        &self,
        class: u32,
        activity: u32,
        decision: &Decision<'_>,
        fields: impl FnOnce() -> Value,
    ) -> bool {
        let write = |log: &Log| {
            log.write(Kind(class, activity), decision, &without_nulls(fields()), Extra::default())
        };
        self.log.as_ref().is_none_or(write)
    }
}

fn without_nulls(value: Value) -> Value {
    let Value::Object(fields) = value else { return value };
    fields
        .into_iter()
        .filter(|(_, field)| !field.is_null())
        .map(|(key, field)| (key, without_nulls(field)))
        .collect()
}

fn actor() -> Value {
    let user = rustix::process::geteuid().as_raw().to_string();
    json!({ "process": { "pid": std::process::id(), "name": "aee-shim" }, "user": { "uid": user } })
}

fn device() -> Value {
    json!({ "type_id": 0, "hostname": rustix::system::uname().nodename().to_string_lossy() })
}

#[derive(Serialize)]
struct Connection<'a> {
    dst_endpoint: Endpoint<'a>,
    connection_info: Way,
}

#[derive(Serialize)]
struct Http<'a> {
    activity_name: &'a str,
    dst_endpoint: Endpoint<'a>,
    http_request: Request<'a>,
}

#[derive(Serialize)]
struct Request<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    http_method: Option<&'a str>,
    url: Url<'a>,
}

#[derive(Serialize)]
struct Url<'a> {
    url_string: &'a str,
}

#[derive(Serialize)]
struct Endpoint<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    hostname: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ip: Option<std::net::IpAddr>,
    port: u16,
}

impl<'a> From<Dial<'a>> for Endpoint<'a> {
    fn from(dial: Dial<'a>) -> Self {
        Self { hostname: dial.name, ip: dial.address.map(|(address, _)| address), port: dial.port }
    }
}

#[derive(Serialize)]
struct Way {
    protocol_name: &'static str,
    direction_id: u8,
}

impl Way {
    /// `direction_id` is 1 for inbound and 2 for outbound.
    fn new(protocol: Protocol, direction_id: u8) -> Self {
        Self { protocol_name: protocol.name(), direction_id }
    }
}
