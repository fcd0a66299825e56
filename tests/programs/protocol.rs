//! Commands and files over the control socket, from a client that uses no SDK, and from bad ones.

use crate::support::{Lab, Run, WORK};

const CLIENT: &str = r#"
import base64, json, os, socket, sys, time
class Command:
    def __init__(self, raw=None, **request):
        self.socket = socket.socket(socket.AF_UNIX); self.socket.connect(sys.argv[1]); self.socket.settimeout(60)
        self.lines = self.socket.makefile("rb")
        self.socket.sendall(raw or json.dumps(request).encode() + b"\n")
        self.reply = json.loads(self.lines.readline())
    def send(self, **event): self.socket.sendall(json.dumps(event).encode() + b"\n"); return self
    def feed(self, data):
        for at in range(0, len(data), 50000): self.send(event="stdin", data=base64.b64encode(data[at:at + 50000]).decode())
        return self
    def finish(self):
        found = {"stdout": b"", "stderr": b""}
        for event in map(json.loads, self.lines):
            if event["event"] == "exit": return {**found, **event}
            if event["event"] in found: found[event["event"]] += base64.b64decode(event["data"])
def sh(script, **options): return Command(command="exec", argv=["sh", "-c", script], **options)
def read(path): return Command(command="read_file", path=path).finish()
def write(path, data): return Command(command="write_file", path=path).feed(data).send(event="close_stdin").finish()
"#;

fn client(lab: &Lab, rules: &str, script: &str) -> String {
    let sandbox = lab.start("box", rules, &[]);
    let socket = sandbox.status["socket"].as_str().unwrap();
    Run::of(lab.command("python3").args(["-c", &format!("{CLIENT}{script}"), socket])).ok()
}

#[test]
fn streams_signals_and_a_terminal_pass_as_events() {
    let script = r#"
done = sh("tr a-z A-Z; echo $V >&2; exit 3", stdin=True, env={"V": [255]}).feed(b"abc").send(event="close_stdin").finish()
print(done["stdout"], done["stderr"], done["status"])
half = sh("cat", stdin=True).feed(b"all"); half.socket.shutdown(socket.SHUT_WR); print(half.finish()["stdout"])
print(sh("sleep 60").send(event="signal", number=15).finish()["status"])
print(len(sh("head -c 3000000 /dev/zero; sleep 60 &").finish()["stdout"]))
shell = sh("read -r _; stty size", terminal={"rows": 5, "columns": 6}).send(event="resize", rows=7, columns=8)
print(shell.feed(b"\n").finish()["stdout"])
print(sh("cat >/dev/null", terminal={"rows": 5, "columns": 6}).feed(b"abc").send(event="close_stdin").finish()["status"])
slow = sh("head -c 343000 /dev/zero", terminal={"rows": 5, "columns": 6}); time.sleep(1); print(len(slow.finish()["stdout"]))
print(Command(command="exec", argv=["true"] + ["x" * 1000] * 500).finish()["status"])
"#;
    let expected = "b'ABC' b'\\xff\\n' 3\nb'all'\n143\n3000000\nb'\\r\\n7 8\\r\\n'\n0\n343000\n0\n";
    assert_eq!(client(&Lab::new(), WORK, script), expected);
}

#[test]
fn files_are_copied_inside_so_the_policy_decides() {
    let script = r#"
data = os.urandom(1 << 20)
print(write("/tmp/a/b", data)["status"], read("/tmp/a/b")["stdout"] == data, sh("ln -s $PWD/key /tmp/link").finish()["status"])
for done in [read("key"), read("/tmp/link"), read("~/../x"), read("."), read(os.environ["HOME"] + "/token"), write("locked", b"x"), write("/usr/new", b"x")]:
    print(done["stdout"], done["errno"] is not None, done["denial"] and done["denial"]["rule"])
"#;
    let outcome = |rules: &str| {
        let lab = Lab::new().file("key", "canary").file("locked", "before").file("../token", "canary");
        (client(&lab, &format!("{WORK}{rules}"), script), lab.read("locked"))
    };
    let (printed, locked) = outcome("allow read \"~/token\"");
    assert_eq!((printed.matches("canary").count(), &*locked), (3, "x"), "control: {printed}");
    let (printed, locked) = outcome("deny read \"./key\"\ndeny write \"./locked\"");
    let rules = ["policy.aee:4", "policy.aee:4", "None", "None", "default", "policy.aee:5", "default"];
    assert_eq!(printed, "0 True 0\n".to_owned() + &rules.map(|rule| format!("b'' True {rule}\n")).concat());
    assert_eq!(locked, "before");
}

#[test]
fn a_bad_client_gets_a_clear_error_and_disturbs_no_other_command() {
    let script = r#"
steady = sh("cat", stdin=True)
for request in [dict(raw=b"{nonsense\n"), dict(raw=b"x" * (9 << 20) + b"\n"), dict(command="exec"), dict(command="exec", argv=[]),
        dict(command="exec", argv=[1]), dict(command="exec", argv=["a\0"]), dict(command="exec", argv=["true"], timeout=-1),
        dict(command="exec", argv=["true"], env={"A=": ""}), dict(command="exec", argv=["true"], timout=1), dict(command="snapshot", label="x")]:
    print(Command(**request).reply["error"])
for line in [b"{}\n", b'{"event": "stdin", "data": "!"}\n', b'{"event": "signal", "number": 999}\n', b"x" * (9 << 20)]:
    command = sh("sleep 60", stdin=True); command.socket.sendall(line); print(command.finish()["error"])
deaf = sh("echo $$ > pid; exec yes", timeout=1)
while sh("test -s pid && ! kill -0 $(cat pid)").finish()["status"]: time.sleep(0.1)
print(deaf.finish()["timed_out"], steady.feed(b"undisturbed").send(event="close_stdin").finish()["stdout"])
"#;
    let printed = client(&Lab::new(), WORK, script);
    let expected = [
        "this is not a request",
        "under 4 MiB",
        "missing field `argv`",
        "names no program",
        "expected a string",
        "NUL byte",
        "seconds above 0",
        "variable's name",
        "no field \"timout\"",
        "--copy-on-write",
        "missing field `event`",
        "not base64",
        "no such signal",
        "4 MiB or more",
        "True b'undisturbed'",
    ];
    assert_eq!(printed.lines().count(), expected.len(), "{printed}");
    for (line, expected) in printed.lines().zip(expected) {
        assert!(line.contains(expected), "{expected}: {line}");
    }
}
