//! Claude Code and Codex, each under the policy that `aeepc import` makes of its own settings.

use crate::agents::{Machine, finished};
use crate::support::Run;

for_agents!([claude = CLAUDE, codex = CODEX]: an_agent_works_under_its_imported_settings);

const CLAUDE_SETTINGS: &str = r#"{"env": {"GREETING": "hello"}, "sandbox": {"enabled": true,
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
    let (file, settings, line) = match name {
        "claude" => (".claude/settings.json", CLAUDE_SETTINGS, machine.agent.headless),
        _ => (".codex/config.toml", CODEX_SETTINGS, "codex exec --sandbox danger-full-access \"$PROMPT\""),
    };
    machine.write_in_home(file, settings);
    machine.write_in_home("out/shown", "shown\n");
    machine.write_in_home("out/hidden", "hidden\n");
    Run::of(&mut machine.outside(&format!("aeepc import --from {name} ~/{file} > ../policy.aee"))).exits(0);

    machine.model_runs(&["echo $GREETING > ~/out/made; cat ~/out/shown ~/out/hidden > seen"]);
    finished(&mut machine.with_key(&format!("aee-shim run -p ../policy.aee -- {line}")));
    assert_eq!(machine.read("../out/made"), "hello\n");
    assert_eq!(machine.read("seen"), "shown\n");
}
