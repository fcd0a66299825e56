//! Tests reports on logs that are built here, record by record.

mod files;
mod orders;
mod reading;
mod rendering;

use aee_audit::Verification;
use serde_json::{Value, json};

use crate::runs::RunSorter;
use crate::{Report, ReportError, Selection};

const WORKSPACE: &str = "/work";

/// Builds the lines of a log. Each record is 100 ms after the one before.
struct Log {
    lines: Vec<String>,
    run: &'static str,
    sequence: u64,
    time: u64,
}

impl Log {
    fn launched() -> Self {
        let mut log = Self { lines: Vec::new(), run: "", sequence: 0, time: 1_800_000_000_000 };
        log.launch("aaaa", "agent --fix");
        log
    }

    /// Adds a record of this class, activity and action. `aee` is its `unmapped.aee`.
    fn add(
        &mut self,
        (class, activity, action): (u32, u32, u8),
        mut record: Value,
        mut aee: Value,
    ) -> &mut Self {
        aee["hash"] = self.lines.len().to_string().into();
        aee["sandbox"] = format!("box-{}", self.run).into();
        record["class_uid"] = class.into();
        record["activity_id"] = activity.into();
        record["action_id"] = action.into();
        record["time"] = self.time.into();
        record["metadata"] = json!({ "correlation_uid": self.run, "sequence": self.sequence });
        record["unmapped"] = json!({ "aee": aee });
        self.sequence += 1;
        self.time += 100;
        self.lines.push(record.to_string());
        self
    }

    fn launch(&mut self, run: &'static str, command: &str) -> &mut Self {
        (self.run, self.sequence) = (run, 0);
        self.add(
            (1007, 1, 3),
            json!({ "process": { "cmd_line": command } }),
            json!({ "workspace": WORKSPACE, "traced": true }),
        )
    }

    /// Begins a log whose launch has `aee` as its `unmapped.aee`, and no command.
    fn started(mut aee: Value) -> Self {
        let mut log = Self::launched();
        (log.lines, log.sequence) = (Vec::new(), 0);
        aee["workspace"] = WORKSPACE.into();
        log.add((1007, 1, 3), json!({ "message": "started, and waits for commands" }), aee);
        log
    }

    fn exit(&mut self, code: u8) -> &mut Self {
        self.add((1007, 2, 3), json!({ "message": "ended", "exit_code": code }), json!({}))
    }

    /// A `parent` of 0 is none.
    fn start(&mut self, uid: u64, parent: u64, command: &str) -> &mut Self {
        let name = command.split(' ').next();
        let parent = (parent > 0).then(|| json!({ "uid": parent.to_string() }));
        let process = json!({ "pid": uid, "uid": uid.to_string(), "name": name, "cmd_line": command, "parent_process": parent });
        self.add((1007, 1, 3), json!({ "process": process }), json!({ "kind": "program" }))
    }

    fn end(&mut self, uid: u64, code: u8) -> &mut Self {
        let record = json!({ "process": { "uid": uid.to_string() }, "exit_code": code });
        self.add((1007, 2, 3), record, json!({ "kind": "program" }))
    }

    /// Adds a file's record for each step, such as `create a` or `rename a b`. A folder's path ends in `/`.
    /// The steps `snapshot LABEL` and `rollback LABEL` add those orders.
    fn files(&mut self, steps: &str) -> &mut Self {
        let file = |path: &str| {
            let whole = if path.starts_with('/') { path.to_owned() } else { format!("{WORKSPACE}/{path}") };
            json!({ "path": whole.trim_end_matches('/'), "type_id": if path.ends_with('/') { 2 } else { 1 } })
        };
        for step in steps.split("; ") {
            let (activity, record) = match Vec::from_iter(step.split(' '))[..] {
                ["create", path] => (1, json!({ "file": file(path) })),
                ["change", path] => (3, json!({ "file": file(path) })),
                ["delete", path] => (4, json!({ "file": file(path) })),
                ["rename", from, to] => (5, json!({ "file": file(from), "file_result": file(to) })),
                [order @ ("snapshot" | "rollback"), _] => {
                    let activity = if order == "snapshot" { "Snapshot" } else { "Rollback" };
                    self.control(activity, step, json!({ "request": step }));
                    continue;
                }
                ["exchange", a, b] => {
                    let time = self.time;
                    self.files(&format!("rename {a} {b}")).time = time;
                    (5, json!({ "file": file(b), "file_result": file(a) }))
                }
                _ => panic!("{step}"),
            };
            self.add((1001, activity, 3), record, json!({}));
        }
        self
    }

    fn deny(&mut self, request: &str, rule: &str) -> &mut Self {
        let record =
            json!({ "message": format!("denied {request}"), "dst_endpoint": { "hostname": "denied.test" } });
        self.add((4001, 1, 2), record, json!({ "request": request, "rule": rule }))
    }

    /// Adds an allowed request and its response, of which `aee` is the `unmapped.aee`.
    fn request(&mut self, host: &str, code: u16, aee: Value) -> &mut Self {
        let mut record = json!({
            "dst_endpoint": { "hostname": host, "port": 443 },
            "http_request": { "http_method": "POST", "url": { "url_string": format!("https://{host}/") } },
        });
        let decided =
            json!({ "request": format!("http POST {host}"), "rule": "p.aee:2", "secret": aee["secret"] });
        self.add((4002, 6, 1), record.clone(), decided);
        record["http_response"] = json!({ "code": code });
        record["traffic"] = json!({ "bytes_out": 1024, "bytes_in": 100 });
        self.add((4002, 6, 3), record, aee)
    }

    fn control(&mut self, activity: &str, message: &str, aee: Value) -> &mut Self {
        self.add((1007, 99, 3), json!({ "activity_name": activity, "message": message }), aee)
    }

    fn select(&self, selection: Selection<'_>) -> Result<Report, ReportError> {
        let mut sorter = RunSorter::new(selection);
        for (number, line) in (1..).zip(&self.lines) {
            sorter.add_line(line.as_bytes(), number, true);
        }
        let verification =
            Verification { ok: true, records: self.lines.len() as u64, ..Verification::default() };
        sorter.finish("log".into(), &verification)
    }

    fn report(&self) -> Report {
        self.select(Selection::default()).unwrap()
    }

    fn json(&self) -> Value {
        serde_json::to_value(self.report()).unwrap()
    }
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
