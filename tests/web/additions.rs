//! `aee-shim allow`: a rule is added to a running sandbox, and perhaps to its policy.

use super::{Web, web};
use crate::support::{Live, Run, WORK};

const RULE: &str = "allow http GET \"https://echo.test/a\"";
const GET: &str = "curl -so /dev/null -w '%{http_code}' https://echo.test/a";

/// A sandbox that runs each line that it is sent.
struct Sandbox(Live);

impl Sandbox {
    fn start(web: &Web, flags: &[&str]) -> Self {
        let mut shim = web.command("aee-shim");
        shim.args(["run", "--name", "box"]).args(flags).args(["--", "bash", "-c", "echo started; exec bash"]);
        Self(Live::start(shim.env("SSL_CERT_FILE", web.root().join("net/cert.pem"))))
    }

    fn output(&mut self, command: &str) -> String {
        let input = self.0.child.stdin.as_mut().unwrap();
        std::io::Write::write_all(input, format!("echo $({command})\n").as_bytes()).unwrap();
        self.0.line().trim().to_owned()
    }
}

fn allow(web: &Web, words: &[&str]) -> Run {
    Run::of(web.command("aee-shim").args(["allow", "box"]).args(words))
}

#[test]
fn a_rule_outlasts_a_reload_and_is_saved_once_as_the_file_ends_its_lines() {
    let web = web!();
    for (end, last) in [("\r\n", "\r\n"), ("\n", "")] {
        let text = format!("aee 1\n{WORK}# mine").replace('\n', end);
        web.write("own.aee", format!("{text}{last}")).unwrap();
        let mut sandbox = Sandbox::start(&web, &["-p", "own.aee"]);
        assert_eq!(sandbox.output(GET), "403", "control");
        allow(&web, &[RULE]).exits(0).shows("for this run");
        web.host("aee-shim reload box");
        assert_eq!((sandbox.output(GET), web.read("own.aee")), ("200".into(), format!("{text}{last}")));

        for _ in 0..2 {
            allow(&web, &[RULE, "--save"]).exits(0).shows("saved to own.aee");
        }
        assert_eq!(web.read("own.aee"), format!("{text}{end}{RULE}{end}"));
        web.write("own.aee", text).unwrap();
        web.host("aee-shim reload box");
        assert_eq!(sandbox.output(GET), "403");
        sandbox.0.finish();
    }
}

#[test]
fn a_policy_of_modules_is_saved_to_a_new_file_that_the_sandbox_cannot_write() {
    let web = web!();
    for flags in [&[][..], &["-p", "std.agent"]] {
        let mut sandbox = Sandbox::start(&web, flags);
        assert_eq!(sandbox.output("echo mine > policy.aee; cat policy.aee"), "mine", "control");
        allow(&web, &[RULE, "--save"]).exits(1).says("does not use the policy.aee");
        assert_eq!(sandbox.output(&format!("rm policy.aee; {GET}")), "403");

        allow(&web, &[RULE, "--save"]).exits(0).shows("-p policy.aee");
        sandbox.output("echo '# a' >> policy.aee; echo b > b; mv b policy.aee; ln policy.aee c; echo d > c; rm policy.aee");
        assert_eq!(web.read("policy.aee"), format!("aee 1\n\nuse std.agent\n\n{RULE}\n"));
        web.host("aee-shim reload box");
        assert_eq!(sandbox.output(GET), "200");
        sandbox.0.finish();
        web.host("aeepc check --strict policy.aee && rm -f policy.aee b c");
    }
}

#[test]
fn a_modules_deny_beats_an_allow_and_is_lifted_by_except() {
    let web = web!();
    web.write(".env", "text\n").unwrap();
    let mut sandbox = Sandbox::start(&web, &["-p", "std.coding"]);
    allow(&web, &["allow read \"./.env\""]).shows("the deny at std.coding:");
    assert_eq!(sandbox.output("cat .env"), "");
    let lift = ["use std.coding except \"./.env\"", "allow write, exec \"./.env\""];
    assert!(!allow(&web, &lift).ok().contains("beats"));
    assert_eq!(sandbox.output("cat .env"), "text");

    allow(&web, &[RULE, "--save"]).exits(1).says(lift[0]);
    allow(&web, &[lift[0], lift[1], RULE, "--save"]).exits(0);
    web.host("aee-shim reload box");
    sandbox.0.finish();
    assert_eq!(Sandbox::start(&web, &["-p", "policy.aee"]).output(&format!("cat .env; {GET}")), "text 200");
}

#[test]
fn bad_input_a_deny_or_a_ceiling_lets_nothing_through() {
    let web = web!();
    let policy = format!("aee 1\n{WORK}deny http GET \"https://chat.test/**\"\n");
    web.write("own.aee", &policy).unwrap();
    web.write("../ceiling.aee", format!("aee 1\n{WORK}{RULE}\n")).unwrap();
    let mut sandbox = Sandbox::start(&web, &["-p", "own.aee", "--within", "../ceiling.aee"]);
    for (rule, why) in [
        ("", "a rule is one line"),
        ("echo.test", "a rule is one line"),
        ("set env \"A\" = \"b\"", "a rule is one line"),
        ("allow http GET \"https://echo.test/a", "has errors"),
        ("allow http GET \"https://echo.test/a\" with nothing", "no secret"),
        ("use std.agent", "only an `except`"),
        ("allow http GET \"https://echo.test/**\"", "permits more"),
    ] {
        allow(&web, &[rule, "--save"]).exits(1).says(why);
    }
    assert_eq!((sandbox.output(GET), web.read("own.aee")), ("403".into(), policy));
    for pointless in
        ["allow http GET \"https://chat.test/a\"", "allow http GET \"https://chat.test/a/**\" trusted"]
    {
        allow(&web, &[pointless]).shows("the deny at own.aee:4 beats it");
    }
    assert!(!allow(&web, &[RULE]).ok().contains("beats"));
    assert_eq!(sandbox.output(GET), "200");
}
