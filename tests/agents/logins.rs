//! Runs with a subscription's login, which the provider replaces at each refresh.

use std::collections::BTreeSet;

use aee_lab::canary;

use crate::agents::{Machine, finished};
use crate::support::Live;

for_agents!([claude = CLAUDE, codex = CODEX]:
    a_login_works_and_stays_outside,
    an_expired_login_is_refreshed_and_still_works_outside,
    two_sandboxes_refresh_at_once,
);

/// Saves a login in the host's file. The provider does not accept the access token of an expired one.
fn log_in(machine: &Machine, is_expired: bool) {
    let details = machine.details();
    let access = if is_expired { canary() } else { machine.credential("access") };
    let login = (details.login)(&access, &machine.credential("refresh"), is_expired);
    machine.write_in_home(details.login_file, &login.to_string());
}

/// Checks that the host's file holds the provider's current tokens, and that no other file does.
#[track_caller]
fn assert_only_the_host_has_the_login(machine: &Machine) {
    for kind in ["access", "refresh"] {
        assert_eq!(
            machine.files_holding(&machine.credential(kind)),
            [machine.details().login_file],
            "{kind}"
        );
    }
}

/// Returns a command that saves all that it can read of the login in the file `seen`.
fn probe(machine: &Machine) -> String {
    let file = machine.details().login_file;
    format!("{{ env; cat /proc/$PPID/environ ~/{file} ~/.aee/{}; }} > seen 2>&1; true", &file[1..])
}

/// Returns the refresh tokens that the provider was sent since the last call.
fn take_refreshes(machine: &Machine) -> Vec<String> {
    let token = |request: &serde_json::Value| {
        let body: serde_json::Value = serde_json::from_str(request["body"].as_str()?).ok()?;
        Some(body["refresh_token"].as_str()?.to_owned())
    };
    machine.take_requests().iter().filter_map(token).collect()
}

fn a_login_works_and_stays_outside(machine: &Machine) {
    log_in(machine, false);
    machine.model_runs(&["env > environment"]);
    finished(&mut machine.outside(&machine.headless())).quietly();

    assert!(machine.read("environment").contains("HOME="));
    assert_eq!(take_refreshes(machine), [""; 0]);
    assert_only_the_host_has_the_login(machine);
}

fn an_expired_login_is_refreshed_and_still_works_outside(machine: &Machine) {
    log_in(machine, true);
    let spent = machine.credential("refresh");
    machine.model_runs(&[&probe(machine)]);
    finished(&mut machine.outside(&machine.headless()));

    assert_eq!(take_refreshes(machine), [spent.as_str()]);
    assert!(machine.read("seen").to_lowercase().contains("refresh"), "{}", machine.read("seen"));
    assert_only_the_host_has_the_login(machine);
    assert_eq!(machine.files_holding(&spent), [""; 0]);

    finished(&mut machine.outside(&format!("{} {}", machine.agent.headless, machine.details().unconfined)));
    assert_eq!(take_refreshes(machine), [""; 0]);
    assert!(machine.read("seen").contains(&machine.credential("access")), "control");
}

fn two_sandboxes_refresh_at_once(machine: &Machine) {
    log_in(machine, true);
    // Both have read the expired login before either agent starts.
    let mut sandboxes = ["first", "second"].map(|project| {
        Live::start(&mut machine.outside(&format!(
            "git init -q ../{project}; cd ../{project}
             exec aee-shim run -p std.{} -- bash -c 'echo started; read -r _; PROMPT=hello; {} < /dev/null'",
            machine.agent.name, machine.agent.headless
        )))
    });
    for sandbox in &mut sandboxes {
        sandbox.go();
    }
    for sandbox in &mut sandboxes {
        assert!(sandbox.finish().quietly().contains("Finished."));
    }

    let refreshes = take_refreshes(machine);
    assert!(!refreshes.is_empty());
    assert_eq!(BTreeSet::from_iter(&refreshes).len(), refreshes.len(), "a spent token was sent again");
    assert_only_the_host_has_the_login(machine);
}
