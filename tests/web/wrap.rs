//! `aee-shim wrap`, on the configurations of several clients. The servers are then started as a client would.

use serde_json::{Value, json};

use super::pins::PAGED;
use crate::support::{Lab, Run, WORK, needs};

const WRAP: &str = "aee-shim wrap -p ../../policy.aee";

fn lab() -> Lab {
    let offer = json!({ "tools": [{ "name": "read" }] }).to_string();
    let lab = Lab::new().file("server.py", PAGED).file("offer.json", &offer);
    lab.policy(&format!("{WORK}allow mcp \"notes\" tool \"read\"\nallow env \"GREETING\""));
    lab
}

/// Starts `words` from another directory, and checks that the server answers and that its calls are filtered.
#[track_caller]
fn check_server(lab: &Lab, words: &[Value]) {
    let call =
        |name| json!({ "jsonrpc": "2.0", "id": name, "method": "tools/call", "params": { "name": name } });
    let script = format!(
        "cd /; printf '%s\\n' '{}' '{}' | PATH=/usr/bin:/bin GREETING=hello \"$@\"",
        call("read"),
        call("erase")
    );
    let words = words.iter().map(|word| word.as_str().unwrap());
    Run::of(lab.command("bash").args(["-c", &script, "client"]).args(words))
        .exits(0)
        .shows(&format!("called hello {}", lab.workspace().display()))
        .shows(r#"denied mcp \"notes\" tool \"erase\""#);
}

fn words(server: &Value) -> Vec<Value> {
    let program = server.get("path").unwrap_or(&server["command"]);
    let words =
        [std::slice::from_ref(program), server["args"].as_array().map_or(&[], Vec::as_slice)].concat();
    program.as_array().cloned().unwrap_or(words)
}

#[test]
fn a_server_of_each_client_starts_wrapped_and_a_second_wrap_changes_nothing() {
    let lab = lab();
    let server = json!({ "command": "python3", "args": ["server.py"], "env": { "GREETING": "hello" } });
    let project = lab.workspace().display().to_string();
    for (config, place) in [
        (json!({ "theme": "dark", "mcpServers": { "notes": server } }), "/mcpServers/notes".to_owned()),
        (json!({ "servers": { "notes": server } }), "/servers/notes".into()),
        (json!({ "mcp": { "inputs": [], "servers": { "notes": server } } }), "/mcp/servers/notes".into()),
        (
            json!({ "mcp": { "notes": { "type": "local", "command": ["python3", "server.py"] } } }),
            "/mcp/notes".into(),
        ),
        (json!({ "context_servers": { "notes": server } }), "/context_servers/notes".into()),
        (
            json!({ "context_servers": { "notes": { "command": { "path": "python3", "args": ["server.py"] } } } }),
            "/context_servers/notes/command".into(),
        ),
        (
            json!({ "projects": { &project: { "mcpServers": { "notes": server } } } }),
            format!("/projects/{}/mcpServers/notes", project.replace('/', "~1")),
        ),
    ] {
        let saved = format!("\u{feff}// Mine.\r\n{config}\r\n");
        lab.write("../client.json", &saved).unwrap();
        let run = lab.try_host(&format!("{WRAP} ../client.json"));
        assert_eq!(run.exits(0).stderr.lines().count(), 1, "{run:#?}");
        assert_eq!(lab.read("../client.json"), saved);
        let mut wrapped: Value = serde_json::from_str(&run.stdout).unwrap();
        check_server(&lab, &words(wrapped.pointer(&place).unwrap()));

        lab.write("../client.json", &run.stdout).unwrap();
        lab.try_host(&format!("{WRAP} ../client.json")).exits(0).prints(&run.stdout).says("wrapped already");
        lab.write("../client.json", run.stdout.replace("/bin/aee-shim", "/gone/aee-shim")).unwrap();
        lab.try_host(&format!("{WRAP} ../client.json")).exits(0).prints(&run.stdout).says("is gone");
        for key in ["command", "path", "args"].map(|key| format!("{place}/{key}")) {
            if let Some(field) = wrapped.pointer_mut(&key) {
                *field = config.pointer(&key).unwrap().clone();
            }
        }
        assert_eq!(wrapped, config, "all else stays");
    }
}

#[test]
fn writing_keeps_a_private_backup_and_a_link() {
    needs!("python3");
    let toml =
        "# Mine.\nmodel = \"small\"\n[mcp_servers.notes]\ncommand = \"python3\"\nargs = [\"server.py\"]\n";
    let lab = lab().file("../dotfiles/config.toml", toml).file("../dotfiles/config.toml.bak", "earlier");
    lab.host("cd ..; chmod 640 dotfiles/config.toml; ln -s dotfiles/config.toml config.toml");
    let write = "cd ..; aee-shim wrap config.toml -p ../policy.aee --workspace project --write";
    lab.try_host(write).exits(0).prints("").says("config.toml.2.bak is the old file");
    lab.try_host(write).exits(0).prints("").says("config.toml is unchanged");
    assert_eq!(
        lab.host("test -L ../config.toml && cd ../dotfiles && ls -A | wc -l; stat -c %a *l *2.bak"),
        "3\n640\n640\n"
    );
    assert_eq!(
        [lab.read("../dotfiles/config.toml.2.bak"), lab.read("../dotfiles/config.toml.bak")],
        [toml, "earlier"]
    );
    let as_json = "python3 -c 'import json, sys, tomllib; print(json.dumps(tomllib.load(sys.stdin.buffer)))' < ../config.toml";
    let wrapped: Value = serde_json::from_str(&lab.host(as_json)).unwrap();
    assert_eq!(wrapped["model"], "small");
    check_server(&lab, &words(&wrapped["mcp_servers"]["notes"]));
}

#[test]
fn it_says_what_each_server_lacks_and_quotes_no_value() {
    let lab = lab();
    lab.policy(&format!("{WORK}secret key = env \"TOKEN\"\nallow http GET \"https://echo.test/a\" with key"));
    let env = json!({ "TOKEN": "canary", "MODE": "canary", "LD_PRELOAD": "canary" });
    let config = json!({
        "mcpServers": {
            "@acme/my notes": { "command": "notes", "env": env },
            "remote": { "url": "https://echo.test/mcp?key=canary" },
            "a b": { "command": "one" },
            "a-b": { "command": "other" },
            "line": { "command": "npx -y canary" },
            "typed": { "command": "notes", "args": [7] },
        },
        "projects": { lab.home().to_str().unwrap(): { "mcpServers": { "home": { "command": "notes" } } } },
    });
    lab.write("client.json", config.to_string()).unwrap();
    let run = lab.try_host(&format!("{WRAP} client.json"));
    run.exits(1)
        .says("add: allow mcp \"acme-my-notes\" tool \"NAME\"")
        .says("add: allow env \"MODE\"\n")
        .says("sets \"LD_PRELOAD\" for the shim too")
        .says("\"remote\" is skipped: it has a URL")
        .says("\"a b\" is NOT wrapped: rename it")
        .says("\"a-b\" is wrapped")
        .says("\"line\" is NOT wrapped: its command is a whole line")
        .says("\"typed\" is NOT wrapped: its command and arguments must be strings")
        .says("is NOT wrapped: its project is no directory, or holds your whole home");
    assert!(!run.stderr.contains("canary"), "{run:#?}");
    let wrapped: Value = serde_json::from_str(&run.stdout).unwrap();
    for place in
        ["/mcpServers/remote", "/mcpServers/a b", "/mcpServers/line", "/mcpServers/typed", "/projects"]
    {
        assert_eq!(wrapped.pointer(place), config.pointer(place));
    }
}

#[test]
fn a_file_or_policy_that_cannot_be_used_changes_nothing() {
    let (lab, good) = (lab(), r#"{"mcpServers": {"notes": {"command": "notes"}}}"#);
    for (file, text, cause) in [
        ("cut.json", &good[..20], "not valid JSON"),
        ("empty.json", "", "has no MCP server"),
        ("client.yaml", "mcpServers:\n  notes:\n    command: notes\n", "must be JSON or TOML"),
        ("dated.toml", "seen = 2026-01-01\n[mcp_servers.notes]\ncommand = \"notes\"\n", "a TOML date"),
    ] {
        lab.write(file, text).unwrap();
        lab.try_host(&format!("{WRAP} {file} --write")).exits(2).says(cause);
        assert_eq!(lab.read(file), text);
    }
    lab.write("good.json", good).unwrap();
    lab.try_host(&format!("{WRAP} missing.json")).exits(2).says("No such file");
    lab.try_host(&format!("{WRAP} good.json --write --workspace missing")).exits(2).says("as the workspace");
    lab.try_host("cd ..; aee-shim wrap project/good.json -p std.base --write")
        .exits(1)
        .says("your whole home");
    lab.policy("allow nonsense");
    lab.try_host(&format!("{WRAP} good.json --write")).exits(1).says("nonsense");
    assert_eq!((lab.read("good.json").as_str(), lab.host("find . -name '*.bak'").as_str()), (good, ""));
    assert!(lab.host("aee-shim wrap good.json -p std.base").contains("\"std.base\""), "control");
}
