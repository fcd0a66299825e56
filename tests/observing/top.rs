//! `aee-shim top` on a real terminal, which is a tmux server of the test's own.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{Lab, Live, WORK, eventually, needs};

const RUNTIME: &str = "export XDG_RUNTIME_DIR=$HOME/run TMUX_TMPDIR=$HOME/run";
const STATEMENT: &str = "allow connect \"db.test:5432\"";

/// A window of 80 by 24 in which `top` runs, and then says how it left the terminal.
struct Window<'a>(&'a Lab);

impl<'a> Window<'a> {
    fn open(lab: &'a Lab) -> Self {
        let script = "before=$(stty -g); sh -c 'echo $$ > pid; exec aee-shim top'; echo \"exit $?\"
                      [ \"$before\" = \"$(stty -g)\" ] && echo restored; sleep 60";
        lab.write("window.sh", script).unwrap();
        lab.host("mkdir -p -m 700 ~/run ~/run/aee");
        let window = Self(lab);
        window.tmux("-f /dev/null new-session -d -x 80 -y 24 bash window.sh");
        window
    }

    fn tmux(&self, words: &str) -> String {
        self.0.host(&format!("{RUNTIME}; tmux -L top {words}"))
    }

    fn shows(&self, text: &str) {
        eventually(text, || self.tmux("capture-pane -p").contains(text));
    }

    /// Waits until the selection takes an answer, and then presses the key.
    fn answer(&self, key: &str) {
        std::thread::sleep(Duration::from_millis(800));
        self.tmux(&format!("send-keys {key}"));
    }
}

impl Drop for Window<'_> {
    fn drop(&mut self) {
        self.0.try_host(&format!("{RUNTIME}; tmux -L top kill-server"));
    }
}

fn fake_sandbox(lab: &Lab) -> Live {
    let status = json!({
        "version": 1, "name": "fake", "pid": 7, "state": "running", "command": ["./agent"], "workspace": "/work",
        "copy_on_write": false, "seconds": 9, "policy_hash": "", "socket": "", "limits": [],
        "waiting": [{ "id": 3, "request": "http POST \"https://api.test/\"", "detail": "", "rule": "policy.aee:2",
                      "seconds_left": 50, "body": "the body" }],
        "denials": [{ "request": "connect \"db.test:5432\"", "message": "no rule allows it",
                      "would_allow": STATEMENT, "count": 1, "seconds_ago": 1 }],
    });
    lab.write("status.json", status.to_string()).and(lab.write("orders", "")).unwrap();
    lab.write("fake.py", include_str!("fake_sandbox.py")).unwrap();
    Live::start(lab.command("python3").arg("fake.py").arg(lab.home().join("run/aee/fake.sock")))
}

#[test]
fn keys_answer_a_sandbox_while_another_is_silent_and_a_reply_is_slow() {
    needs!("tmux", "python3");
    let lab = Lab::new().file("slow", "");
    let window = Window::open(&lab);
    window.shows("aee-shim run -- COMMAND");
    let mut shim =
        lab.shim(&format!("{WORK}limit time 1h"), &["--name", "real"], &["sh", "-c", "echo started; cat"]);
    let real = Live::start(shim.env("XDG_RUNTIME_DIR", lab.home().join("run")));
    window.shows("of 1h");
    real.signal("STOP");
    let _fake = fake_sandbox(&lab);
    window.shows("real  silent");
    window.shows("│ the body");

    window.tmux("set-buffer d \\; paste-buffer -p");
    window.answer("o");
    window.shows("waiting for the reply");
    window.tmux("send-keys Down");
    window.shows(STATEMENT);
    lab.host("rm slow");
    window.shows("fake: approved");
    window.answer("s");
    window.shows("fake: the policy is read-only");
    assert_eq!(
        Value::from(lab.events("orders")),
        json!([{ "command": "approve", "id": 3, "scope": "once" }, { "command": "allow", "rule": STATEMENT, "save": true }])
    );

    real.signal("CONT");
    window.shows("real  running");
    window.tmux("resize-window -x 30 -y 4");
    window.shows("too small");
    window.tmux("resize-window -x 80 -y 24");
    window.shows(STATEMENT);
    window.tmux("send-keys q");
    window.shows("exit 0\nrestored");
}

#[test]
fn ctrl_c_and_a_signal_restore_the_terminal() {
    needs!("tmux");
    for ending in ["send-keys C-c", "run-shell \"kill $(cat pid)\""] {
        let lab = Lab::new();
        let window = Window::open(&lab);
        window.shows("No sandbox");
        window.tmux(ending);
        window.shows("exit 0\nrestored");
        assert_eq!(window.tmux("display -p '#{alternate_on} #{cursor_flag}'"), "0 1\n");
    }
}

#[test]
fn without_a_terminal_it_prints_what_ps_does() {
    needs!("python3");
    let lab = Lab::new();
    lab.host("mkdir -m 700 ~/run ~/run/aee");
    let _fake = fake_sandbox(&lab);
    for flags in ["", "--format json"] {
        let [top, ps] =
            ["top", "ps"].map(|command| lab.host(&format!("{RUNTIME}; aee-shim {command} {flags}")));
        assert!(top.contains("https://api.test/") && top == ps, "{top}");
    }
}
