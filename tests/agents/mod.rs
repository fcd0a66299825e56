//! The real coding agents under their modules in `std`, with made-up logins, against the mocks in `providers`.

/// Makes a module for each of these functions, with a test that calls it for each of these rows of the table.
macro_rules! for_agents {
    ($agents:tt: $($test:ident),+ $(,)?) => {
        $(mod $test { for_agents!(@each $test $agents); })+
    };
    (@each $test:ident [$($name:ident = $row:ident),+]) => {
        $(#[test]
        fn $name() {
            crate::support::needs_network!();
            crate::support::needs!("git", "node", "tmux", "zstd");
            if let Some(machine) = crate::agents::Machine::with(&crate::agents::table::$row) {
                super::$test(&machine);
            }
        })+
    };
}

mod claude_code;
mod headless;
mod imported;
mod logins;
mod screens;
mod table;

/// The same tests, where there are no namespaces.
#[expect(clippy::duplicate_mod, reason = "the module's name chooses the mode")]
#[path = "."]
mod landlock_only {
    mod claude_code;
    mod headless;
    mod logins;
    mod screens;
}

use std::path::Path;
use std::process::Command;

use aee_lab::canary;
use serde_json::{Value, json};

use self::table::{Agent, Details, INSTALLED, Program};
use crate::support::{Lab, Live, Run, skip_for};

/// A user's machine, with one agent installed, a repository as the workspace, and an account with the provider.
struct Machine {
    _providers: Live,
    lab: Lab,
    agent: &'static Agent,
}

impl std::ops::Deref for Machine {
    type Target = Lab;
    fn deref(&self) -> &Lab {
        &self.lab
    }
}

impl Machine {
    /// Returns `None` if the agent is not installed, and the test is skipped.
    fn with(agent: &'static Agent) -> Option<Self> {
        let (Program::Executable(path) | Program::PythonModule(path)) = agent.program;
        let (installed, name) = (format!("{INSTALLED}/{path}"), agent.name);
        if !Path::new(&installed).exists() {
            skip_for(name);
            return None;
        }
        let mut lab = Lab::repository(":");
        lab.host(&match agent.program {
            Program::Executable(_) => format!("ln -s {installed} ../../bin/{name}"),
            Program::PythonModule(_) => format!(
                "printf '#!/bin/sh\\nPYTHONPATH={installed} exec /usr/bin/python3 -m {name} \"$@\"' > ../../bin/{name}
                 chmod +x ../../bin/{name}"
            ),
        });
        lab.host("mkdir -m 700 ../../run");
        lab.0.start_empty_network().unwrap();
        let mocks = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/agents/providers").read_dir().unwrap();
        for mock in mocks.map(Result::unwrap).filter(|mock| mock.path().is_file()) {
            let copy = Path::new("../../net/providers").join(mock.file_name());
            lab.write(copy, std::fs::read(mock.path()).unwrap()).unwrap();
        }
        let account = json!({ "key": canary(), "access": canary(), "refresh": canary() });
        lab.write("../../net/account", account.to_string()).unwrap();
        let serve = "cd ../../net; exec python3 -B providers/server.py 2> server.log";
        let machine =
            Self { _providers: Live::start(lab.far_command("bash").args(["-c", serve])), lab, agent };
        for (path, text) in agent.installed_files {
            machine.write_in_home(path, text);
        }
        Some(machine)
    }

    fn details(&self) -> &'static Details {
        self.agent.details.as_ref().unwrap()
    }

    /// Returns the `key`, `access` token or `refresh` token that the provider accepts now.
    fn credential(&self, kind: &str) -> String {
        self.events("../../net/account")[0][kind].as_str().unwrap().to_owned()
    }

    fn write_in_home(&self, path: &str, text: &str) {
        self.write(self.home().join(path), text).unwrap();
    }

    /// From now on the model has the agent run these commands, one in each turn.
    fn model_runs(&self, commands: &[&str]) {
        self.write("../../net/script", json!(commands).to_string()).unwrap();
    }

    /// Returns a command that runs `script` with no sandbox, and with no API key.
    fn outside(&self, script: &str) -> Command {
        let mut command = self.command("bash");
        command.args(["-c", script]).env("PROMPT", "hello").env("XDG_RUNTIME_DIR", self.root().join("run"));
        command.env("SSL_CERT_FILE", self.root().join("net/cert.pem"));
        command
    }

    /// Returns `line` as a user would type it to run it under the agent's module.
    fn sandboxed(&self, line: &str) -> String {
        format!("aee-shim run --name agent -p std.{} -- {line}", self.agent.name)
    }

    /// Returns a command that runs `script` with no sandbox, and with the API key in its environment.
    fn with_key(&self, script: &str) -> Command {
        let mut command = self.outside(script);
        command.env(self.agent.key_variable, self.credential("key"));
        command
    }

    fn headless(&self) -> String {
        self.sandboxed(self.agent.headless)
    }

    /// Returns what reached the providers since the last call.
    fn take_requests(&self) -> Vec<Value> {
        let requests = self.events("../../net/requests");
        self.write("../../net/requests", "").unwrap();
        requests
    }

    fn take_text(&self) -> String {
        Value::from(self.take_requests()).to_string()
    }

    /// Returns the files in the home that hold `text`, among them the sandboxes' caches.
    fn files_holding(&self, text: &str) -> Vec<String> {
        let found = self.try_host(&format!("cd && grep -rlF -D skip -- '{text}' | sort"));
        found.stdout.lines().map(str::to_owned).collect()
    }
}

/// Runs an agent, and checks that it showed the model's last answer.
#[track_caller]
fn finished(command: &mut Command) -> Run {
    let run = Run::of(command);
    assert!(run.exits(0).stdout.contains("Finished."), "{run:#?}");
    run
}
