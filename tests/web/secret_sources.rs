//! The sources of a secret: `or`, `field`, `optional`, `unless`, and a command that is asked again.

use super::{Web, web};
use crate::support::{Run, WORK};

const SEND: &str = "allow http ANY \"https://echo.test/**\", \"https://forge.test/api/**\" with key\n";

/// Returns the token of each request that reached a site.
fn tokens_sent(web: &Web) -> Vec<String> {
    let token = |request: &serde_json::Value| {
        request["headers"]["authorization"].as_str().unwrap().replace("Bearer ", "")
    };
    web.take_requests().iter().map(token).collect()
}

#[test]
fn the_first_source_that_is_there_is_sent_and_every_one_is_hidden() {
    let web = web!();
    web.write("a.json", r#"{"api": {"key": "canary-json"}}"#).unwrap();
    web.write("b.toml", "[api]\r\nkey = 'canary-toml'").unwrap();
    web.write(".env", "NOTE=it's mine\nexport KEY=canary-$HOME\n").unwrap();
    web.write("plain", "canary-plain\n").unwrap();
    let rules = format!(
        r#"{SEND}allow env "LAST"
secret key = env "UNSET" or file "./a.json" field "api.key" or file "./b.toml" field "api.key"
  or file "./.env" field "KEY" or file "./plain" or env "LAST""#
    );
    let script = "curl -s https://echo.test/; cat a.json b.toml .env plain; env";
    let run = |rules: &str| Run::of(web.shim(rules, &[], script).env("LAST", "canary-last")).started();
    assert_eq!(run("allow env \"LAST\"").stdout.matches("canary-").count(), 5, "control");
    for (file, token) in
        [("a.json", "json"), ("b.toml", "toml"), (".env", "$HOME"), ("plain", "plain"), ("none", "last")]
    {
        let run = run(&rules);
        run.shows("=aee_placeholder_");
        assert!(!run.stdout.contains("canary-"), "{run:#?}");
        assert_eq!(tokens_sent(&web), [format!("canary-{token}")]);
        web.host(&format!("rm -f {file}"));
    }
}

#[test]
fn a_missing_secret_stops_the_launch_unless_it_may_be_missing() {
    let web = web!();
    let missing = format!("{SEND}secret key = env \"UNSET\" or file \"./a.json\" field \"key\"");
    web.refused(&format!("{WORK}{missing} because \"log in first\"")).says("log in first");
    let other = "\nallow http GET \"https://chat.test/\" with other\nsecret other = env";
    web.refused(&format!("{WORK}{missing} unless other{other} \"UNSET_TOO\" optional")).says("`key`");
    for rules in [format!("{missing} optional"), format!("{missing} unless other{other} \"TOKEN\"")] {
        web.run(&rules, "curl -s https://echo.test/").shows("none of the sources");
    }
    assert_eq!(web.take_requests().len(), 0);

    web.write("a.json", r#"{"key": "canary-cut"#).unwrap();
    let broken = web.refused(&format!("{WORK}{missing} optional"));
    assert!(!broken.says("not valid JSON").stderr.contains("canary"));
}

#[test]
fn a_command_is_asked_again_after_a_401_or_when_its_token_expires() {
    let web = web!();
    web.write("../next.sh", "cd; head -1 queue; sed -i 1d queue").unwrap();
    let rules = format!("{SEND}secret key = command \"sh\", \"~/next.sh\"");
    let valid = web.token.as_str();
    // The claims are {"exp":1} and {"exp":9999999999}.
    let (expired, fresh) = ("head.eyJleHAiOjF9.signature", "head.eyJleHAiOjk5OTk5OTk5OTl9.signature");
    for (queue, url, sent) in [
        (["revoked", valid, "unused"], "forge.test/api/x", &["revoked", valid, valid][..]),
        ([expired, fresh, "unused"], "echo.test/", &[fresh, fresh]),
    ] {
        web.write("../queue", queue.join("\n") + "\n").unwrap();
        let request = format!("-d body https://{url}");
        assert_eq!(web.statuses(&rules, &[&request, &request]), [200, 200]);
        assert_eq!(tokens_sent(&web), sent);
        assert_eq!(web.read("../queue"), "unused\n");
    }
    web.write("../queue", "revoked\n").unwrap();
    web.run(&rules, "curl -sw '%{http_code}' https://forge.test/api/x").prints("401").says("gives no other");
}

#[test]
fn the_script_of_a_source_that_was_not_needed_cannot_be_changed() {
    let web = web!();
    for (source, after) in [("", "changed\n"), (" or command \"sh\", \"./token.sh\"", "echo token\n")] {
        web.write("token.sh", "echo token\n").unwrap();
        web.run(&format!("{SEND}secret key = env \"TOKEN\"{source}"), "echo changed > token.sh");
        assert_eq!(web.read("token.sh"), after);
    }
}
