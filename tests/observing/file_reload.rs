//! `reload` changes the rules on files that the broker decides. `landlock_only` runs the same tests without
//! namespaces.

use crate::support::{AGENT, Lab, Live, Run, WORK, is_landlock_only, needs};

/// Every open waits for the broker under this.
const DOTENV: &str = "use std.agent\ndeny read \"./**/.env*\"\n";
const SHELL: &str = r#"echo started; while read -r line; do (eval "$line") > /dev/null 2>&1; echo $?; done"#;

/// A running sandbox that tries each command that it is given.
struct Agent<'a> {
    lab: &'a Lab,
    live: Live,
}

impl<'a> Agent<'a> {
    fn start(lab: &'a Lab, rules: &str) -> Self {
        Self::start_with(lab, rules, &[], "")
    }

    fn start_with(lab: &'a Lab, rules: &str, flags: &[&str], first: &str) -> Self {
        let flags = [&["--name", "box"], flags].concat();
        Self { lab, live: lab.live_with(rules, &flags, &format!("{first}\n{SHELL}")) }
    }

    #[track_caller]
    fn can(&mut self, command: &str) -> bool {
        use std::io::Write;
        writeln!(self.live.child.stdin.as_mut().unwrap(), "{command}").unwrap();
        self.live.line().trim().parse::<u8>().expect("the sandbox has ended") == 0
    }

    fn try_reload(&self, rules: &str) -> Run {
        self.lab.policy(rules);
        self.lab.try_host("aee-shim reload box")
    }

    #[track_caller]
    fn reload(&self, rules: &str) {
        self.try_reload(rules).exits(0);
    }

    /// Reloads a policy that the sandbox could have written, by the hash that the first refusal gives.
    #[track_caller]
    fn confirm(&self, rules: &str) -> Run {
        let refused = self.try_reload(rules);
        refused.exits(1).says("where the sandbox can write");
        self.lab.try_host(&format!("aee-shim reload box {}", refused.stderr.split_once("with: ").unwrap().1))
    }
}

#[test]
fn the_line_that_a_denial_offers_lets_the_running_sandbox_go_on() {
    let lab = Lab::new().file(".vscode/settings.json", "old").file(".vscode/tasks.json", "old");
    let mut agent = Agent::start(&lab, AGENT);
    assert!(!agent.can("echo new > .vscode/settings.json"));
    let paths = r#""./.vscode/settings.json", "./.envrc""#;
    agent.reload(&format!("use std.agent except {paths}\nallow write, exec {paths}"));
    assert!(agent.can("echo new > .vscode/settings.json && echo new > .envrc"));
    assert!(!agent.can("echo new > .vscode/tasks.json"));
    assert_eq!([lab.read(".vscode/settings.json"), lab.read(".vscode/tasks.json")], ["new\n", "old"]);

    agent.reload(AGENT);
    assert!(!agent.can("echo again > .vscode/settings.json"));
    let pattern = r#""./.vscode/*.json""#;
    agent.reload(&format!("use std.agent except {pattern}\nallow write, exec {pattern}"));
    assert!(agent.can("echo new > .vscode/tasks.json") && !agent.can("touch .vscode/other"));
    // Without the `allow`, the exception takes the file out of the workspace's grant.
    agent.try_reload(&format!("use std.agent except {paths}")).exits(1).says("takes a restart");
}

#[test]
fn a_deny_gains_an_exception_and_a_stand_in_and_goes() {
    let lab = Lab::new().file(".env", "real").file(".env.test", "test").file("sample", "sample");
    let mut agent = Agent::start(&lab, DOTENV);
    assert!(!agent.can("cat .env.test"));
    let excepted = format!("{} except \"./.env.test\"", DOTENV.trim_end());
    agent.reload(&excepted);
    assert!(agent.can("grep test .env.test") && !agent.can("cat .env"));
    agent.reload(&format!("{excepted} instead \"./sample\""));
    assert!(agent.can("grep sample .env"));
    agent.reload(AGENT);
    assert!(agent.can("grep real .env"));
}

#[test]
fn a_new_deny_holds_under_every_name_but_for_open_descriptors() {
    let lab = Lab::new().file("key", "secret").file("real/token", "secret").file("keys/a", "secret");
    let mut agent = Agent::start_with(&lab, DOTENV, &[], "exec 7< key");
    assert!(agent.can("ln key hard && ln -s real linked && ln -s real/token b.pem"));
    let reads = ["cat key", "cat hard", "cat real/token", "cat keys/a"];
    assert!(reads.iter().all(|read| agent.can(read)), "control");
    for linked in ["./linked/token", "./**/*.pem"] {
        agent.reload(&format!("{DOTENV}deny read \"./key\", \"./keys/a\", \"{linked}\""));
        for command in reads.iter().chain(&["mv keys moved", "mv key moved"]) {
            assert!(!agent.can(command), "{linked}: {command}");
        }
    }
    assert!(agent.can("grep secret <&7"));
}

#[test]
fn a_deny_can_take_a_whole_grant_and_give_it_back_even_while_paused() {
    let lab = Lab::new();
    let mut agent = Agent::start(&lab, AGENT);
    lab.host("aee-shim pause box");
    agent.reload(&format!("{AGENT}deny write \".\""));
    lab.host("aee-shim resume box");
    assert!(!agent.can("touch a") && agent.can("touch /tmp/a"));
    agent.reload(AGENT);
    assert!(agent.can("touch a"));
}

#[test]
fn denials_name_the_rule_and_the_line_that_are_in_force() {
    let lab = Lab::new();
    let rules = format!("{WORK}deny write \"./a\", \"./b\"\n");
    let mut agent = Agent::start(&lab, &rules);
    assert!(!agent.can("touch a"));
    agent.reload(&format!("\n\n{rules}"));
    assert!(!agent.can("touch b"));
    agent.reload(&format!("deny write \"./a\" because \"it is new\"\n{WORK}"));
    assert!(!agent.can("touch a") && agent.can("touch b"));
    let run = agent.live.finish();
    run.says("\"./a\" by policy.aee:4").says("\"./b\" by policy.aee:6");
    run.says("\"./a\" by policy.aee:2 (it is new)");
}

#[test]
fn what_the_launch_cannot_serve_is_refused_by_its_rule() {
    let lab = Lab::new().file("../shown/a", "").file("../other/a", "").file("../kept/a", "").file("key", "");
    let [shown, kept] = ["allow read \"~/shown\"\n", "allow write \"~/kept\"\ndeny write \"~/kept\"\n"];
    let rules = format!("{WORK}deny write \"./a\"\n{shown}{kept}");
    let mut agent = Agent::start(&lab, &rules);
    let added = [
        ("allow read \"~/other\"", "do not permit `read \"~/other\"`"),
        ("allow read \"~/missing\"", "do not permit `read \"~/missing\"`"),
        ("allow write \"~/shown/a\"", "do not permit `write \"~/shown/a\"`"),
        ("deny read \"./key\"", "without watching reads"),
        ("deny exec \"./key\"", "without watching"),
        ("deny write \"./key\" unless committed", "git's refs"),
        ("deny write \"/dev/null\"", "\"/dev/null\""),
        ("deny exec \"/tmp\"", "\"/tmp\" is fixed"),
        ("deny read \"/etc/hosts\"", "\"/etc/hosts\" is fixed"),
    ];
    for (rule, why) in added {
        let refused = agent.try_reload(&format!("{rules}{rule}"));
        refused.exits(1).says("policy.aee:8 adds").says(why).says("takes a restart");
    }
    agent.try_reload(&rules.replace(shown, "")).exits(1).says("was at policy.aee:5").says("takes a restart");
    agent.try_reload(&rules.replace("deny write \"~/kept\"", "")).exits(1).says("was at policy.aee:7");
    assert!(!agent.can("touch a") && agent.can("touch key && cat ~/shown/a"));
    agent.reload(&format!("{rules}deny write \"./key\"\nallow read \"~/shown/a\""));
    assert!(!agent.can("touch key"));
}

#[test]
fn an_unchanged_allow_keeps_what_it_found_at_the_launch() {
    let lab = Lab::new();
    let rules = format!("{AGENT}allow read \"~/later\"\nallow exec program \"bash\"\n");
    let mut agent = Agent::start(&lab, &rules);
    lab.host("echo text > ~/later");
    agent.reload(&format!("{rules}deny write \"./a\""));
    assert!(!agent.can("touch a") && !agent.can("cat ~/later") && agent.can("bash -c 'touch b'"));
}

#[test]
fn controls_secrets_and_lockfiles_outlast_the_rules_around_them() {
    let lock = r#"{"lockfileVersion": 3, "packages": {}}"#;
    let lab =
        Lab::new().file("own.aee", "aee 1\n").file("token", "made-up-token").file("package-lock.json", lock);
    let secret = "secret key = file \"./token\"\n";
    let locked = "allow npm install \"https://a.test\" locked \"./package-lock.json\"\n";
    let mut agent = Agent::start(&lab, &format!("{AGENT}{secret}{locked}use \"./home/project/own.aee\""));
    agent.reload(&format!("{WORK}{secret}\n{locked}"));
    assert!(agent.can("touch .envrc"), "control");
    for command in ["cat token", "echo >> own.aee", "rm package-lock.json"] {
        assert!(!agent.can(command), "{command}");
    }
    agent.live.finish().says("\"./package-lock.json\" by policy.aee:6");
}

#[test]
fn a_new_file_of_the_policy_becomes_read_only() {
    let lab = Lab::new().file("more.aee", "aee 1\ndeny write \"./a\"\n");
    let mut agent = Agent::start(&lab, AGENT);
    assert!(agent.can("touch more.aee a"), "control");
    agent.confirm(&format!("{AGENT}use \"./home/project/more.aee\"")).exits(0);
    assert!(!agent.can("echo >> more.aee") && !agent.can("rm more.aee") && !agent.can("touch a"));
    // It is the name that is protected, whether or not a file has it.
    lab.host("rm more.aee");
    agent.reload(&format!("{AGENT}deny write \"./b\""));
    assert!(!agent.can("touch more.aee") && agent.can("touch a"));
}

#[test]
fn a_new_file_of_the_policy_that_no_broker_could_protect_is_refused() {
    let lab = Lab::new().file("more.aee", "aee 1\nallow connect \"a.test:1\"\n");
    let extended = format!("{WORK}use \"./home/project/more.aee\"");
    // The broker makes every write of a sandbox that has a log, as a named one does, or has no namespaces.
    if !is_landlock_only() {
        let mut unnamed = lab.live(WORK, "pause");
        let reload = format!("aee-shim reload {}", lab.json("ps")["sandboxes"][0]["name"]);
        lab.policy(&extended);
        let refused = lab.try_host(&reload);
        lab.try_host(&format!("{reload} {}", refused.stderr.split_once("with: ").unwrap().1))
            .exits(1)
            .says("\"./more.aee\" would have to become read-only")
            .says("takes a restart");
        unnamed.finish();
    }
    let mut agent = Agent::start(&lab, WORK);
    agent.confirm(&extended).exits(0);
    assert!(!agent.can("echo >> more.aee"));
}

#[test]
fn a_file_that_any_earlier_policy_left_writable_needs_the_hash() {
    let lab = Lab::new().file("rules/more.aee", "aee 1\n");
    let closed = format!("{WORK}deny write \"./rules\"\n");
    let mut agent = Agent::start(&lab, &closed);
    agent.reload(WORK);
    assert!(agent.can(r#"echo 'allow connect "a.test:1"' >> rules/more.aee"#));
    agent.reload(&closed);
    agent.confirm(&format!("{closed}use \"./home/project/rules/more.aee\"")).exits(0);
}

#[test]
fn unless_committed_takes_the_users_commits_and_not_those_from_before_the_reload() {
    needs!("git");
    let lab = Lab::repository("echo first > deploy");
    lab.host(
        "git checkout -qb users && echo users > deploy && git commit -qam users && git checkout -q main",
    );
    let mut agent = Agent::start(&lab, AGENT);
    let commit = "git -c user.name=a -c user.email=a@a.test commit -qam own";
    assert!(
        agent.can(&format!("git checkout -qb own && echo own > deploy && {commit} && git checkout -q main"))
    );
    agent.reload(&format!("{AGENT}deny write \"./deploy\" unless committed"));
    assert!(agent.can("git checkout -q users"));
    assert!(!agent.can("git checkout -q own") && !agent.can("echo own > deploy"));
    assert_eq!(lab.read("deploy"), "users\n");
}

#[test]
fn a_deny_of_exec_moves_to_another_program() {
    let lab = Lab::new();
    lab.host("cp /bin/true one && cp /bin/true two");
    let mut agent = Agent::start(&lab, &format!("{WORK}deny exec \"./one\""));
    assert!(!agent.can("./one") && agent.can("./two"));
    agent.reload(&format!("{WORK}deny exec \"./two\""));
    assert!(agent.can("./one") && !agent.can("./two"));
}

#[test]
fn a_deny_comes_to_go_by_content() {
    needs!("git");
    let lab = Lab::repository(":");
    let rules = format!("{WORK}deny write repository \"config\"");
    let mut agent = Agent::start(&lab, &rules);
    assert!(!agent.can("git config user.name one"));
    for modifier in ["unless harmless", "if harmful"] {
        agent.reload(&format!("{rules} {modifier}"));
        assert!(agent.can(&format!("git config user.name '{modifier}'")), "{modifier}");
        assert!(!agent.can("git config core.pager inside"), "{modifier}");
        assert_eq!(lab.host("git config --local user.name").trim(), modifier);
    }
}

#[test]
fn a_ceiling_still_binds() {
    let lab = Lab::new().file("../ceiling.aee", &format!("aee 1\n{WORK}deny write \"./a\""));
    let rules = format!("{WORK}deny write \"./a\", \"./b\"");
    let mut agent = Agent::start_with(&lab, &rules, &["--within", "../ceiling.aee"], "");
    agent.try_reload(WORK).exits(1);
    agent.reload(&format!("{WORK}deny write \"./a\""));
    assert!(agent.can("touch b") && !agent.can("touch a"));
}

#[test]
fn a_layer_takes_no_rule_that_apply_would_not_know() {
    if is_landlock_only() {
        return aee_lab::skipped("--copy-on-write needs namespaces");
    }
    let lab = Lab::new();
    let mut agent = Agent::start_with(&lab, AGENT, &["--copy-on-write"], "");
    let refused = agent.try_reload(&format!("{AGENT}deny write \"./a\""));
    refused.exits(1).says("policy.aee:3 adds").says("`apply`").says("takes a restart");
    assert!(!agent.can("touch .envrc"));
    agent
        .try_reload("use std.agent except \"./.envrc\"\nallow write, exec \"./.envrc\"")
        .exits(0)
        .says("`apply`");
    assert!(agent.can("touch .envrc a"));
    agent.live.finish().exits(0);
    let applied = lab.try_host("aee-shim apply box --skip-refused");
    assert!(lab.has("a") && !lab.has(".envrc"), "{applied:#?}");
}

#[test]
fn calls_that_are_under_way_survive_reloads() {
    let lab = Lab::new();
    let work =
        "until [ -e stop ]; do echo a > f && ln -s f l && mv l m && cat m && rm m f || touch failed; done";
    let mut agent = Agent::start_with(&lab, DOTENV, &[], &format!("({work}; touch ended) > /dev/null &"));
    for round in 0..8 {
        agent.reload(&format!("{DOTENV}deny write \"./{round}\""));
        assert!(!agent.can(&format!("touch {round}")) && agent.can(&format!("touch {}", round + 1)));
    }
    assert!(agent.can("touch stop; until [ -e ended ]; do sleep 0.01; done") && !lab.has("failed"));
}
