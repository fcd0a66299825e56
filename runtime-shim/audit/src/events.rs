//! Builds one OCSF 1.8 event for each thing that happens in a run.
//!
//! Each method that records returns false if `--audit` was given and the event could not be written. The
//! caller must then refuse what the event is about.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Mutex, OnceLock};

use aee_plan::{Dial, Origin, Protocol, Quota, quote};
use serde::Serialize;
use serde_json::{Value, json};

use crate::caller::Caller;
use crate::decision::Decision;
use crate::launch::LaunchDetails;
use crate::log::{ExtraFields, Log};
use crate::ocsf::{
    Action, ControlActivity, Direction, EventType, FileActivity, SIGNING_ACTIVITY, UNKNOWN_TYPE,
};
use crate::recent_denials::RecentDenials;

/// An HTTP request that the gateway has decided.
pub struct InspectedRequest<'a> {
    pub dial: Dial<'a>,
    pub method: &'a str,
    /// The URL has no query.
    pub url: &'a str,
    /// The name of the secret that goes with it.
    pub secret: Option<&'a str>,
}

/// Records the events of one run. Without a log, every method succeeds and writes nothing.
pub struct Audit {
    pub log: Option<Log>,
    pub denials: RecentDenials,
    /// This is empty for a sandbox that was started to take the commands of `exec`.
    command: Vec<String>,
    /// The process ID of the sandbox's init, once it has been launched.
    init: OnceLock<i32>,
    /// The user and process IDs of the peer whose order is being carried out.
    ordering_peer: Mutex<Option<(u32, Option<i32>)>>,
}

impl Audit {
    pub fn new(log: Option<Log>, command: &[std::ffi::OsString]) -> Self {
        let command =
            crate::redact_command(&Vec::from_iter(command.iter().map(|word| word.to_string_lossy())), &[]);
        Self {
            log,
            denials: RecentDenials::default(),
            command,
            init: OnceLock::new(),
            ordering_peer: Mutex::default(),
        }
    }

    /// Records the launch. The signing key is loaded here, so init must have been forked already.
    pub fn launch(&self, init: i32, details: &LaunchDetails<'_>) -> bool {
        self.init.get_or_init(|| init);
        if let Some(log) = &self.log {
            log.begin_signing();
        }
        let message = if self.command.is_empty() { "started, and waits for commands" } else { "launched" };
        self.write_lifecycle(EventType::LAUNCH, None, message, None, Some(details))
    }

    /// Records the end of the run, with the limit that caused it, if one did.
    pub fn exit(&self, status: u8, limit: Option<(Quota, &Origin)>) -> bool {
        if let Some(log) = &self.log {
            log.sign_every_record();
        }
        let reached = limit.map(|(quota, _)| format!("reached its {} limit", quota.resource.name()));
        self.write_lifecycle(
            EventType::TERMINATE,
            Some(status),
            reached.as_deref().unwrap_or("ended"),
            limit.map(|(_, origin)| origin),
            None,
        )
    }

    /// Records that a limit or a rule on system calls has acted on the sandbox, or that a command was ended.
    pub fn restraint(&self, decision: &Decision<'_>) -> bool {
        self.write_control(ControlActivity::Restrain, decision, ExtraFields::default())
    }

    /// Says whose orders are recorded from now on, by the user and process IDs of the connection's peer. Set it
    /// back to `None` once the order has been carried out.
    pub fn set_ordering_peer(&self, peer: Option<(u32, Option<i32>)>) {
        if let Ok(mut ordering_peer) = self.ordering_peer.lock() {
            *ordering_peer = peer;
        }
    }

    /// Records an order from the control socket, or a request that waits for one. `id` is that request's.
    pub fn control(&self, activity: ControlActivity, decision: &Decision<'_>, id: Option<u64>) -> bool {
        self.write_control(activity, decision, ExtraFields { id, ..ExtraFields::default() })
    }

    /// Records that the sandbox has gained `label`, by the decision's request.
    pub fn label(&self, decision: &Decision<'_>, label: &str) -> bool {
        self.write_control(
            ControlActivity::Label,
            decision,
            ExtraFields { label: Some(label), ..ExtraFields::default() },
        )
    }

    /// Records a reload. This record and all later ones carry the new hash, unless it cannot be written.
    pub fn reload(&self, decision: &Decision<'_>, policy_hash: &str) -> bool {
        self.write_control(
            ControlActivity::Reload,
            decision,
            ExtraFields { new_policy: Some(policy_hash), ..ExtraFields::default() },
        )
    }

    fn write_control(
        &self,
        activity: ControlActivity,
        decision: &Decision<'_>,
        extra: ExtraFields<'_>,
    ) -> bool {
        let fields = || json!({ "activity_name": activity.name(), "actor": actor(), "device": device(), "process": self.process_object() });
        let Some(log) = &self.log else { return true };
        // Other threads record these three, at any time.
        let is_order =
            !matches!(activity, ControlActivity::Restrain | ControlActivity::Ask | ControlActivity::Withdraw);
        let peer = self.ordering_peer.lock().ok().and_then(|peer| *peer).filter(|_| is_order);
        let by = peer.map(|(uid, pid)| Caller::of_peer(uid, pid));
        log.write(
            EventType::CONTROL,
            decision,
            &without_nulls(fields()),
            ExtraFields { by: by.as_ref(), ..extra },
        )
    }

    fn process_object(&self) -> Value {
        let line = self.command.first().map(|_| self.command.join(" "));
        json!({ "pid": self.init.get(), "name": self.command.first(), "cmd_line": line })
    }

    fn write_lifecycle(
        &self,
        event: EventType,
        status: Option<u8>,
        message: &str,
        rule: Option<&Origin>,
        launch: Option<&LaunchDetails<'_>>,
    ) -> bool {
        let Some(log) = &self.log else { return true };
        let request = match self.command.first() {
            Some(program) => format!("exec {}", quote(program)),
            None => format!("sandbox {}", quote(&log.name)),
        };
        let decision = Decision { action: Action::Observed, request, rule, message };
        let fields = json!({ "actor": actor(), "device": device(), "process": self.process_object(), "exit_code": status });
        let workspace = (event == EventType::LAUNCH).then_some(&*log.workspace);
        log.write(
            event,
            &decision,
            &without_nulls(fields),
            ExtraFields { workspace, launch, ..ExtraFields::default() },
        )
    }

    // `outbound` and `request` run for every request, so they serialise structs and build no `Value`.
    pub fn outbound(&self, decision: &Decision<'_>, dial: Dial<'_>) -> bool {
        let fields = ConnectionFields::outbound(dial);
        self.log.as_ref().is_none_or(|log| {
            log.write(EventType::OPEN_CONNECTION, decision, &fields, ExtraFields::default())
        })
    }

    pub fn request(
        &self,
        decision: &Decision<'_>,
        InspectedRequest { dial, method, url, secret }: InspectedRequest<'_>,
    ) -> bool {
        let event = EventType::of_request(method);
        let fields = HttpFields::new(dial, method, url);
        let extra = ExtraFields {
            secret,
            program: dial.caller.map(|caller| &*caller.executable),
            ..ExtraFields::default()
        };

        self.log.as_ref().is_none_or(|log| log.write(event, decision, &fields, extra))
    }

    /// Records a message to or from the MCP server that is the command.
    pub fn message(&self, decision: &Decision<'_>, server: &str) -> bool {
        self.mcp(decision, server, "stdio")
    }

    /// Records that an MCP server has added a tool or a prompt to its list.
    pub fn new_definition(&self, decision: &Decision<'_>, server: &str) -> bool {
        self.mcp(decision, server, "server")
    }

    fn mcp(&self, decision: &Decision<'_>, server: &str, source: &str) -> bool {
        self.write(EventType::MCP_MESSAGE, decision, || {
            json!({
                "activity_name": "MCP",
                "actor": actor(),
                "api": { "operation": decision.request, "service": { "name": server } },
                "src_endpoint": { "name": source },
            })
        })
    }

    /// Records a signature that the sandbox's SSH agent gave, or a request that it refused.
    pub fn signing(&self, decision: &Decision<'_>) -> bool {
        self.write(EventType::SIGNING, decision, || {
            json!({
                "activity_name": SIGNING_ACTIVITY,
                "actor": actor(),
                "api": { "operation": decision.request, "service": { "name": "ssh-agent" } },
                "src_endpoint": { "name": "sandbox" },
            })
        })
    }

    /// Records a connection from `peer` to the sandbox's server on `port`.
    pub fn inbound(&self, decision: &Decision<'_>, peer: SocketAddr, port: u16) -> bool {
        self.write(EventType::OPEN_CONNECTION, decision, || {
            json!({
                "src_endpoint": { "ip": peer.ip(), "port": peer.port() },
                "dst_endpoint": { "hostname": "localhost", "port": port },
                "connection_info": ConnectionInfo::new(Protocol::Tcp, Direction::Inbound),
            })
        })
    }

    pub fn file(&self, decision: &Decision<'_>, activity: FileActivity, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let file = || json!({ "name": name, "path": path.to_string_lossy(), "type_id": UNKNOWN_TYPE });
        self.write(
            EventType::of_file(activity),
            decision,
            || json!({ "actor": actor(), "device": device(), "file": file() }),
        )
    }

    /// Returns false if there is a log and the event is not in it.
    fn write(&self, event: EventType, decision: &Decision<'_>, fields: impl FnOnce() -> Value) -> bool {
        let write = |log: &Log| log.write(event, decision, &without_nulls(fields()), ExtraFields::default());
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

/// Returns OCSF's `actor` object, which describes the shim and its user.
fn actor() -> Value {
    let user = rustix::process::geteuid().as_raw().to_string();
    json!({ "process": { "pid": std::process::id(), "name": "aee-shim" }, "user": { "uid": user } })
}

fn device() -> Value {
    json!({ "type_id": UNKNOWN_TYPE, "hostname": rustix::system::uname().nodename().to_string_lossy() })
}

#[derive(Serialize)]
pub struct ConnectionFields<'a> {
    dst_endpoint: Endpoint<'a>,
    connection_info: ConnectionInfo,
}

impl<'a> ConnectionFields<'a> {
    pub fn outbound(dial: Dial<'a>) -> Self {
        Self {
            dst_endpoint: dial.into(),
            connection_info: ConnectionInfo::new(dial.protocol, Direction::Outbound),
        }
    }
}

#[derive(Serialize)]
pub struct HttpFields<'a> {
    activity_name: &'a str,
    dst_endpoint: Endpoint<'a>,
    http_request: HttpRequest<'a>,
}

impl<'a> HttpFields<'a> {
    pub fn new(dial: Dial<'a>, method: &'a str, url: &'a str) -> Self {
        let http_method = (!EventType::of_request(method).is_other()).then_some(method);
        let http_request = HttpRequest { http_method, url: Url { url_string: url } };
        Self { activity_name: method, dst_endpoint: dial.into(), http_request }
    }
}

#[derive(Serialize)]
struct HttpRequest<'a> {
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
pub struct ConnectionInfo {
    protocol_name: &'static str,
    direction_id: u8,
}

impl ConnectionInfo {
    pub fn new(protocol: Protocol, direction: Direction) -> Self {
        Self { protocol_name: protocol.name(), direction_id: direction as u8 }
    }
}
