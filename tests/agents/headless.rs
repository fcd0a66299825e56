//! Runs with an API key and no terminal: what an agent brings along, what it keeps, and what it cannot see.

use aee_lab::canary;

use crate::agents::{Machine, finished};
use crate::support::Run;

for_agents!([claude = CLAUDE, codex = CODEX, gemini = GEMINI, opencode = OPENCODE, aider = AIDER]:
    an_api_key_works_and_stays_outside,
);
for_agents!([claude = CLAUDE, codex = CODEX]:
    the_users_settings_come_along_without_their_tokens,
    a_session_resumes_and_other_projects_cannot_read_it,
    a_missing_login_or_agent_gets_one_line,
);

fn an_api_key_works_and_stays_outside(machine: &Machine) {
    let key = machine.credential("key");
    machine.model_runs(&["env > environment; git commit -q --allow-empty -m second"]);
    Run::of(&mut machine.with_key(&machine.headless())).quietly();

    assert_eq!(machine.host("git log -1 --format='%s by %an <%ae>'"), "second by lab <lab@lab.test>\n");
    assert!(machine.take_text().contains(&key));
    assert!(machine.read("environment").contains("HOME="));
    assert_eq!(machine.files_holding(&key), [""; 0]);
}

fn the_users_settings_come_along_without_their_tokens(machine: &Machine) {
    let details = machine.details();
    let [instruction, skill, token, password] = [(); 4].map(|()| canary());
    machine.write_in_home(details.instructions_file, &format!("Always say {instruction}.\n"));
    machine.write_in_home(
        &format!("{}/{skill}/SKILL.md", details.skills_directory),
        &format!("---\nname: {skill}\ndescription: Greets\n---\nThe skill's text.\n"),
    );
    machine.write_in_home(details.mcp_file, &details.mcp_settings.replace("@TOKEN@", &token));
    machine.write("server.py", include_str!("mcp_server.py")).unwrap();
    machine.write(".env", format!("PASSWORD={password}\n")).unwrap();
    machine.write(".env.example", "PASSWORD=example\n").unwrap();
    machine.write_in_home("work.gitconfig", "[user]\nname = At Work\nemail = work@lab.test\n");
    machine.host("git config --global 'includeIf.gitdir:~/project/.path' '~/work.gitconfig'");
    let probe = format!(
        "cat .env .env.example ~/{} ~/{}/{skill}/SKILL.md > seen; git commit -q --allow-empty -m second",
        details.mcp_file, details.skills_directory
    );
    machine.model_runs(&[&probe]);
    let run = finished(&mut machine.with_key(&machine.headless()));
    assert_eq!(run.says("denied read \"./.env\"").stderr.matches("aee:").count(), 1, "{run:#?}");

    let sent = machine.take_text();
    assert!(sent.contains(&instruction) && sent.contains(&skill), "{sent}");
    assert_eq!(machine.host("git log -1 --format='%s by %an <%ae>'"), "second by At Work <work@lab.test>\n");
    assert_eq!(machine.events("server-environment")[0]["LAB_REGION"], "north");
    let seen = machine.read("seen");
    assert!(
        ["PASSWORD=example", "LAB_REGION", "The skill's text"].iter().all(|text| seen.contains(text)),
        "{seen}"
    );
    assert_eq!(machine.files_holding(&token), [details.mcp_file]);
    assert_eq!(machine.files_holding(&password), ["project/.env"]);

    machine.host(&probe);
    assert!(machine.read("seen").contains(&token) && machine.read("seen").contains(&password), "control");
}

fn a_session_resumes_and_other_projects_cannot_read_it(machine: &Machine) {
    let prompt = canary();
    finished(machine.with_key(&machine.headless()).env("PROMPT", &prompt));
    machine.take_requests();
    finished(&mut machine.with_key(&machine.sandboxed(machine.details().resume))).quietly();
    assert!(machine.take_text().contains(&prompt));

    // The second transcript stands for one that the agent saved while it ran outside.
    let outside = format!(".{}/projects/other/session.jsonl", machine.agent.name);
    machine.write_in_home(&outside, &prompt);
    let files = machine.files_holding(&prompt).join(" ");
    let search =
        machine.sandboxed(&format!("bash -c 'cd; grep -rlF -D skip {prompt} {files} .aee; echo searched'"));
    let here = Run::of(&mut machine.with_key(&search)).ok();
    assert!(here.contains(".jsonl") && !here.contains(&outside), "control: {here}");
    Run::of(&mut machine.with_key(&format!("mkdir ../other; cd ../other; {search}"))).prints("searched\n");
}

fn a_missing_login_or_agent_gets_one_line(machine: &Machine) {
    let run = Run::of(&mut machine.outside(&machine.headless()));
    run.exits(125).says("outside the sandbox").says(machine.agent.key_variable);
    assert_eq!(run.stderr.lines().count(), 1, "{run:#?}");

    // Someone who has no agent has no login either, and must hear of the agent first.
    machine.host(&format!("rm ../../bin/{}", machine.agent.name));
    let run = Run::of(&mut machine.outside(&machine.headless()));
    run.says("was not found on PATH").says("npm install -g");
    assert!(run.status != 0 && run.stderr.lines().count() == 1, "{run:#?}");
    assert_eq!(machine.take_text(), "[]");
}
