//! What only Claude Code has: plugins, worktrees under `.claude`, and permissions saved in the project.

use crate::agents::{Machine, finished};
use crate::support::Run;

for_agents!([claude = CLAUDE]: a_plugin_and_a_worktree_work_with_no_denial, the_offered_line_saves_a_permission);

fn a_plugin_and_a_worktree_work_with_no_denial(machine: &Machine) {
    let market = ".claude/plugins/marketplaces/market";
    for (file, text) in [
        (
            ".claude-plugin/marketplace.json",
            r#"{"name": "market", "owner": {"name": "lab"}, "plugins": [{"name": "p", "source": "./p"}]}"#,
        ),
        ("p/.claude-plugin/plugin.json", r#"{"name": "p", "version": "1.0.0"}"#),
        (
            "p/hooks/hooks.json",
            r#"{"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "touch hooked"}]}]}}"#,
        ),
    ] {
        machine.write_in_home(&format!("{market}/{file}"), text);
    }
    let install = format!("claude plugin marketplace add ~/{market} && claude plugin install p@market");
    Run::of(&mut machine.outside(&format!("mkdir .claude && {install}"))).ok();
    machine.model_runs(&["git add hooked && git commit -qm second"]);
    finished(&mut machine.with_key(&format!("{} --worktree task", machine.headless()))).quietly();

    assert_eq!(machine.host("git show --name-only --format=%s worktree-task"), "second\n\nhooked\n");
}

/// "Don't ask again" saves as this script does, through a file with a random name.
fn the_offered_line_saves_a_permission(machine: &Machine) {
    let file = ".claude/settings.local.json";
    let save = format!("new={file}.tmp.$$.$RANDOM; echo {{}} > $new && mv $new {file}");
    let run = |rules: &str| {
        let line = format!("aee-shim run -p {} -- bash -c '{save}'", machine.policy(rules).display());
        Run::of(&mut machine.with_key(&line))
    };
    machine.host("mkdir .claude");
    let refused = run("use std.claude");
    assert!(!machine.has(file));

    let offered = refused.stderr.lines().find_map(|line| line.split_once("to allow it, write: ")).unwrap().1;
    run(&offered.replace(" and add: ", "\n")).quietly();
    assert_eq!(machine.read(file), "{}\n");
}
