//! Claude Code and Codex, each under the policy that `aeepc import` makes of its own settings.

use crate::agents::{Machine, finished};
use crate::support::Run;

for_agents!([claude = CLAUDE, codex = CODEX]: an_agent_works_under_its_imported_settings);

const CLAUDE_SETTINGS: &str = r#"{"env": {"GREETING": "hello"}, "sandbox": {"enabled": true, "failIfUnavailable": true,
    "filesystem": {"denyRead": ["~/", "~/out/hidden"], "allowWrite": ["~/out"]},
    "network": {"deniedDomains": ["*"]},
    "credentials": {"envVars": [{"name": "ANTHROPIC_API_KEY", "mode": "deny"}]}}}"#;
const CODEX_SETTINGS: &str = r#"
default_permissions = "own"
shell_environment_policy = { exclude = ["CODEX_*"], set.GREETING = "hello" }
[permissions.own]
extends = ":workspace"
filesystem = { "~" = "deny", "~/out" = "write", "~/out/hidden" = "deny" }
"#;

fn an_agent_works_under_its_imported_settings(machine: &Machine) {
    let name = machine.agent.name;
    let (file, settings, arguments) = match name {
        "claude" => ("project/.claude/settings.json", CLAUDE_SETTINGS, "--dangerously-skip-permissions -p"),
        _ => (".codex/own.config.toml", CODEX_SETTINGS, "exec"),
    };
    machine.write_in_home(file, settings);
    machine.write_in_home("out/shown", "shown\n");
    machine.write_in_home("out/hidden", "hidden\n");
    Run::of(&mut machine.outside(&format!("aeepc import --from {name} ~/{file} > policy.aee"))).exits(0);

    machine.model_runs(&["echo $GREETING > ~/out/made; cat ~/out/shown ~/out/hidden > seen"]);
    let policy = machine.read("policy.aee");
    let start = policy.lines().find_map(|line| line.strip_prefix("# Start it with: ")).unwrap();
    finished(&mut machine.with_key(&format!("{start} {arguments} \"$PROMPT\"")));
    assert_eq!(machine.read("../out/made"), "hello\n");
    assert_eq!(machine.read("seen"), "shown\n");
}
