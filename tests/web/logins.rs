//! A login that the sandbox refreshes, while its tokens stay outside.

use serde_json::{Value, json};

use super::{Web, web};
use crate::support::{Live, Run, WORK, eventually};

const FILE: &str = "../.tool/login";
const RULES: &str = r#"cache "~/.aee/tool" as "TOOL"
secret login = file "~/.tool/login" field "t.access" into "~/.aee/tool" keep "plan"
  refresh "https://echo.test:9443/token" field "t.refresh" expires "t.expires" lock directory "~/.tool/lock"
allow http ANY "https://echo.test:9443/token", "https://echo.test:9443/me" with login
allow read "~/.tool"
"#;
const FUNCTIONS: &str = r#"token=$(grep -o '"refresh": "[^"]*' $TOOL/login | cut -d'"' -f4)
post() { curl -s https://echo.test:9443/token "$@"; }
refresh() { post -d grant_type=refresh_token -d refresh_token=$token "$@"; }
me() { curl -s https://echo.test:9443/me; }
"#;

fn log_in(web: &Web, refresh: &str) {
    let login = json!({ "plan": "max", "private": "canary-note", "t": { "access": "canary-old", "refresh": refresh, "expires": 1 } });
    web.write(FILE, login.to_string()).unwrap();
}

/// Starts the server, which lasts as long as the result, and gives the user an expired login.
fn server(web: &Web) -> Live {
    log_in(web, "canary-refresh-0");
    web.write("../../net/refreshes", "").unwrap();
    web.sdk_server("", include_str!("oauth_server.py"))
}

/// Runs a script, and checks that it saw no token.
#[track_caller]
fn run(web: &Web, script: &str) -> Run {
    let run = web.run(RULES, &format!("{FUNCTIONS}{script}"));
    assert!(!format!("{run:?}").contains("canary"), "{run:#?}");
    run
}

fn live(web: &Web, script: &str) -> Live {
    web.live(RULES, &format!("{FUNCTIONS}{script}"))
}

fn saved(web: &Web) -> Value {
    serde_json::from_str(&web.read(FILE)).unwrap()
}

fn refreshes(web: &Web) -> usize {
    web.read("../../net/refreshes").lines().count()
}

#[test]
fn a_refresh_as_a_form_or_as_json_is_saved_outside() {
    let web = web!();
    let _server = server(&web);
    web.host("chmod 640 ~/.tool/login");
    let home = web.home().display().to_string();
    run(&web, &format!("cat $TOOL/login; me; refresh; me; cat {home}/.tool/*"))
        .shows("\"plan\": \"max\"")
        .shows("\"expired\"\n")
        .shows("\"access_token\":\"aee_placeholder_")
        .shows("\"welcome\"\n");
    assert_eq!(saved(&web)["t"]["refresh"], "canary-refresh-1");

    let body =
        r#"{\"grant_type\": \"refresh_token\", \"refresh_token\": \"$token\", \"audience\": \"other\"}"#;
    run(&web, &format!("post -H content-type:application/json -d \"{body}\"; me")).shows("\"welcome\"");
    let login = saved(&web);
    assert_eq!([&login["t"]["access"], &login["private"]], ["canary-access-2", "canary-note"]);
    assert!(login["t"]["expires"].as_i64().unwrap() > 1 << 40);
    assert_eq!(
        web.events("../../net/refreshes")[1],
        json!({ "grant_type": "refresh_token", "refresh_token": "canary-refresh-1" })
    );
    assert_eq!(web.host("ls -A ~/.tool; stat -c %a ~/.tool/login"), "login\n640\n");
}

#[test]
fn a_refresh_is_saved_though_the_client_or_the_sandbox_ends() {
    let web = web!();
    let _server = server(&web);
    let home = web.home().display().to_string();
    for (count, ends_sandbox) in [(1, false), (2, true)] {
        web.write("../../net/hold", "").unwrap();
        let script = format!(
            "curl -s https://echo.test:9443/token -d grant_type=refresh_token -d refresh_token=$token &
             read -r _; kill $!; wait; cat {home}/.tool/{{*,.??*}} 2>/dev/null | wc -c; read -r _"
        );
        let mut live = live(&web, &script);
        eventually("the refresh", || refreshes(&web) == count);
        live.go();
        assert_eq!(live.line(), "0\n", "the file that awaits the new tokens can be opened");
        if ends_sandbox {
            live.signal("TERM");
            // This is longer than the gateway gives any other connection.
            std::thread::sleep(std::time::Duration::from_secs(4));
        }
        web.host("rm ../../net/hold");
        eventually("the new token", || saved(&web)["t"]["refresh"] == format!("canary-refresh-{count}"));
        live.finish();
    }
    assert_eq!(web.host("ls -A ~/.tool"), "login\n");
}

#[test]
fn a_refresh_waits_for_the_lock_and_two_sandboxes_spend_one_token() {
    let web = web!();
    let _server = server(&web);
    web.host("mkdir ~/.tool/lock");
    let started = std::time::Instant::now();
    run(&web, "refresh -m 0.5; echo $?").prints("28\n");
    assert!(started.elapsed().as_secs() < 20, "the shim waited for a refresh that it had not sent");

    let sandboxes = [live(&web, "refresh; me"), live(&web, "refresh; me")];
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert_eq!(refreshes(&web), 0);
    web.host("rmdir ~/.tool/lock");
    for mut sandbox in sandboxes {
        sandbox.finish().shows("expires_in").shows("\"welcome\"");
    }
    assert_eq!(refreshes(&web), 1);
}

#[test]
fn a_login_made_during_a_refresh_is_kept() {
    let web = web!();
    let _server = server(&web);
    web.write("../../net/hold", "").unwrap();
    let mut live = live(&web, "refresh");
    eventually("the refresh", || refreshes(&web) == 1);
    log_in(&web, "another-account");
    web.host("rm ../../net/hold");
    assert!(!live.finish().shows("aee_placeholder_").stdout.contains("canary"));
    assert_eq!(saved(&web)["t"]["refresh"], "another-account");
}

#[test]
fn a_refresh_that_is_foreign_unsavable_or_refused_leaves_the_login_as_it_was() {
    let web = web!();
    let _server = server(&web);
    let before = saved(&web);
    let foreign = "post -d grant_type=refresh_token -d refresh_token=strangers
                   post -d grant_type=authorization_code -d code=x -d refresh_token=$token
                   refresh -X PUT";
    assert_eq!(run(&web, foreign).stdout.matches("only the refresh of your login").count(), 3);
    web.host("chmod 500 ~/.tool");
    run(&web, "refresh").shows("no refresh is sent");
    web.host("chmod 700 ~/.tool");
    assert_eq!((refreshes(&web), saved(&web)), (0, before));

    log_in(&web, "canary-revoked");
    run(&web, "refresh -w '%{http_code}'").shows("invalid_grant").shows("400");
    assert_eq!(saved(&web)["t"]["refresh"], "canary-revoked");

    log_in(&web, "canary-refresh-0");
    run(&web, "refresh; me").shows("\"welcome\"");
}

#[test]
fn a_login_that_is_mounted_into_a_container_is_saved_in_place_or_not_refreshed() {
    let web = web!();
    let _server = server(&web);
    web.policy(&format!("{WORK}{RULES}"));
    web.write("refresh.sh", format!("{FUNCTIONS}refresh")).unwrap();
    for (mode, reply, token) in [("ro", "no refresh is sent", 0), ("rw", "aee_placeholder_", 1)] {
        let script = format!(
            "mount --bind -o {mode} ~/.tool/login ~/.tool/login && SSL_CERT_FILE=../../net/cert.pem \
             setpriv --ambient-caps -all --inh-caps -all aee-shim run -p ../../policy.aee -- bash refresh.sh"
        );
        Run::of(web.command("unshare").args(["-c", "--keep-caps", "--mount", "bash", "-c", &script]))
            .shows(reply);
        assert_eq!(saved(&web)["t"]["refresh"], format!("canary-refresh-{token}"));
        assert_eq!(refreshes(&web), token);
    }
}
