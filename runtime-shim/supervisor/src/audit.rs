//! The audit log: one OCSF 1.8 event a line.

use std::fs::File;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Once, OnceLock};

use aee_gateway::Judged;
use aee_plan::{Dial, Origin, Protocol, Quota, quote};
use serde_json::{Value, json};

use crate::notice::say;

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
    file: Option<File>,
    command: Vec<String>,
    init: OnceLock<i32>,
    complaint: Once,
}

impl Audit {
    pub fn open(path: Option<&Path>, command: &[std::ffi::OsString]) -> io::Result<Self> {
        let file =
            path.map(|path| File::options().append(true).create(true).mode(0o600).open(path)).transpose()?;
        Ok(Self {
            file,
            command: command.iter().map(|word| word.to_string_lossy().into_owned()).collect(),
            init: OnceLock::new(),
            complaint: Once::new(),
        })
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
        let fields = || json!({ "activity_name": "Restrain", "actor": actor(), "device": device(), "process": self.sandbox() });
        self.write(1007, OTHER, decision, fields)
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

    pub fn outbound(&self, decision: &Decision<'_>, dial: Dial<'_>) -> bool {
        self.write(
            4001,
            1,
            decision,
            || json!({ "dst_endpoint": endpoint(dial), "connection_info": connection(dial.protocol, 2) }),
        )
    }

    pub fn request(
        &self,
        decision: &Decision<'_>,
        Judged { dial, method, url, secret, .. }: Judged<'_>,
    ) -> bool {
        const METHODS: [&str; 9] =
            ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH"];
        let known = (1..).zip(METHODS).find(|(_, known)| *known == method);
        self.write(4002, known.map_or(OTHER, |(activity, _)| activity), decision, || {
            json!({
                "activity_name": method,
                "dst_endpoint": endpoint(dial),
                "http_request": { "http_method": known.map(|(_, method)| method), "url": { "url_string": url } },
                "unmapped": { "secret": secret, "program": dial.caller.map(|caller| &caller.executable) },
            })
        })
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
                "connection_info": connection(Protocol::Tcp, 1),
            })
        })
    }

    /// `activity` is 1 for a file that was created, and 3 for one that was replaced.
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
        let Some(mut file) = self.file.as_ref() else { return true };
        let mut event = json!({
            "category_uid": class / 1000,
            "class_uid": class,
            "activity_id": activity,
            "type_uid": class * 100 + activity,
            "time": std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
            "severity_id": if matches!(decision.action, Action::Denied) { 3 } else { 1 },
            "action_id": decision.action as u8,
            "message": decision.message,
            "metadata": {
                "version": "1.8.0",
                "profiles": ["security_control"],
                "product": { "name": "aee", "vendor_name": "aee", "version": env!("CARGO_PKG_VERSION") },
            },
            "unmapped": { "aee": {
                "request": decision.request,
                "rule": decision.rule.map_or("default", |origin| &origin.rule),
                "because": decision.rule.and_then(|origin| origin.because.as_ref()),
            } },
        });
        if let Value::Object(mut fields) = fields() {
            if let (Some(Value::Object(ours)), Some(Value::Object(more))) =
                (event.pointer_mut("/unmapped/aee"), fields.remove("unmapped"))
            {
                ours.extend(more);
            }
            event.as_object_mut().into_iter().for_each(|event| event.append(&mut fields));
        }
        drop_nulls(&mut event);
        // JSON leaves DEL and the C1 controls as they are, and a terminal would obey them.
        let escape =
            |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() };
        let line = event.to_string().chars().map(escape).collect::<String>() + "\n";
        let written = file.write_all(line.as_bytes());
        written
            .inspect_err(|error| {
                self.complaint.call_once(|| {
                    say(format!("cannot write the audit log, so requests are refused: {error}"))
                })
            })
            .is_ok()
    }
}

fn drop_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null());
        fields.values_mut().for_each(drop_nulls);
    }
}

fn actor() -> Value {
    let user = rustix::process::geteuid().as_raw().to_string();
    json!({ "process": { "pid": std::process::id(), "name": "aee-shim" }, "user": { "uid": user } })
}

fn endpoint(dial: Dial<'_>) -> Value {
    json!({ "hostname": dial.name, "ip": dial.address.map(|(address, _)| address), "port": dial.port })
}

fn device() -> Value {
    json!({ "type_id": 0, "hostname": rustix::system::uname().nodename().to_string_lossy() })
}

/// `direction` is 1 for inbound and 2 for outbound.
fn connection(protocol: Protocol, direction: u8) -> Value {
    json!({ "protocol_name": protocol.name(), "direction_id": direction })
}
