//! `git sign`, with real git, ssh-agent, ssh-keygen and sshd. `landlock_only` runs the same tests.

use crate::support::{AGENT, Lab, Run, is_landlock_only, needs, needs_network};

const SETTINGS: &str = "use std.agent\nallow read \"~/.gitconfig\", \"~/signers\"\n";
const SIGN: &str = "allow git sign \"~/.ssh/id.pub\"\n";
const COMMIT: &str = "git commit -q --allow-empty -m second";
/// Scripts for `outside`. The second leaves the key in the user's agent alone.
const NO_AGENT: &str = "unset SSH_AUTH_SOCK";
const ONLY_IN_AGENT: &str = "[ ! -e ~/.ssh/id ] || mv ~/.ssh/id ~/away; ssh-add -q ~/away";

/// A repository whose user signs every commit with a key that also logs in to the lab's sshd. Only with the
/// network does the lab's user have the name that OpenSSH needs.
fn signing_lab() -> Lab {
    let lab = Lab::repository("mkdir ~/.ssh");
    lab.host(r#"cd ../../net; printf '%s\n' "HostKey $PWD/host_key" "AuthorizedKeysFile $HOME/.ssh/id.pub" 'PidFile none' 'StrictModes no' > sshd_config"#);
    let lab = lab.networked();
    new_key(&lab, "-t ed25519");
    lab.host(
        "git config --global gpg.format ssh && git config --global user.signingkey '~/.ssh/id.pub' \
         && git config --global commit.gpgsign true && git config --global gpg.ssh.allowedSignersFile '~/signers'",
    );
    lab
}

fn new_key(lab: &Lab, options: &str) {
    lab.host(&format!(
        "rm -f ~/.ssh/id* ~/away && ssh-keygen -q -N '' {options} -f ~/.ssh/id && echo lab@lab.test $(cat ~/.ssh/id.pub) >> ~/signers"
    ));
}

/// Runs `outside` beside a new agent of the user's, and then `script` in a sandbox that logs to ~/log.
#[track_caller]
fn run(lab: &Lab, outside: &str, rules: &str, script: &str) -> Run {
    lab.policy(rules);
    let launch =
        format!("rm -f ~/log; {outside} && aee-shim run -p ../../policy.aee --audit ~/log -- bash -c \"$0\"");
    let words = ["bash", "-c", &launch, &format!("echo started\n{script}")];
    Run::of(lab.command("ssh-agent").env("TMPDIR", lab.root()).args(words)).started()
}

/// Returns git's verdict outside on each commit, newest first: `G` for a good signature, and `N` for none.
fn verdicts(lab: &Lab) -> String {
    lab.host("git log --format=%G?").replace('\n', "")
}

/// Returns the messages of the last run's records on signing that have this `action_id`.
fn records(lab: &Lab, action: u8) -> Vec<String> {
    let events = lab.events("../log").into_iter();
    let found = events.filter(|event| event["activity_name"] == "Sign" && event["action_id"] == action);
    found.map(|event| event["message"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn one_line_makes_commits_tags_and_rebases_signed() {
    needs_network!();
    needs!("git", "ssh", "sshd");
    let lab = signing_lab();
    let refused = run(&lab, ONLY_IN_AGENT, SETTINGS, COMMIT);
    assert_eq!(refused.exits(128).offered_line(), SIGN);
    assert_eq!(verdicts(&lab), "N");
    let declined = format!("{SETTINGS}{}", SIGN.replace("allow", "deny").replace('\n', " quiet"));
    assert_eq!(Run::quietly(run(&lab, ONLY_IN_AGENT, &declined, "echo $SSH_AUTH_SOCK")), "\n");

    let script = format!(
        "{COMMIT} && git rebase -qf --root && git tag -sm one v1 && git log --show-signature && git tag -v v1 2>&1"
    );
    let shown = Run::quietly(run(&lab, ONLY_IN_AGENT, &format!("{SETTINGS}{SIGN}"), &script));
    assert_eq!(shown.matches("Good \"git\" signature for lab@lab.test").count(), 3, "{shown}");
    assert_eq!(verdicts(&lab), "GG");

    // The log names what was signed, so that a signature can be traced to its run.
    let digest = lab.host("git cat-file tag v1 | sed '/BEGIN SSH SIG/,$d' | sha512sum | cut -d' ' -f1");
    let fingerprint = lab.host("ssh-keygen -lf ~/.ssh/id.pub | cut -d' ' -f2");
    let signed = records(&lab, 1);
    assert_eq!(signed.len(), 4);
    assert_eq!(signed[3], format!("signed sha512:{} with {}", digest.trim(), fingerprint.trim()));
    let report = lab.host("aee-shim report ~/log");
    assert!(report.contains("Signatures") && !report.contains("MCP"), "{report}");
    assert_eq!(lab.host("find ~/.local/state/aee -name '.aee-*'"), "");
}

#[test]
fn each_type_of_key_signs_from_its_file_and_from_the_users_agent() {
    needs_network!();
    needs!("git", "ssh", "sshd");
    let lab = signing_lab();
    for options in ["-t ed25519", "-t ecdsa -b 521", "-t rsa -b 2048", "-t ecdsa -m PEM"] {
        new_key(&lab, options);
        for outside in [NO_AGENT, ONLY_IN_AGENT] {
            Run::quietly(run(&lab, outside, &format!("{SETTINGS}{SIGN}"), COMMIT));
        }
    }
    assert_eq!(verdicts(&lab), "GGGGGGGGN");
}

#[test]
fn the_private_key_stays_outside_however_it_is_named_and_granted() {
    needs_network!();
    needs!("git", "ssh", "sshd");
    let lab = signing_lab();
    let literal = format!("key::{}", lab.read("../.ssh/id.pub").trim());
    let wide = format!("{SETTINGS}allow read \"~/.ssh\"\n");
    assert!(run(&lab, NO_AGENT, &wide, "cat ~/.ssh/id").ok().contains("PRIVATE KEY"), "control");
    for (in_git, in_rule) in
        [("~/.ssh/id", "~/.ssh/id.pub"), (&*literal, "~/.ssh/id"), ("~/.ssh/id.pub", &*literal)]
    {
        lab.host(&format!("git config --global user.signingkey '{in_git}'"));
        for grants in [SETTINGS, &wide] {
            let rules = format!("{grants}allow git sign \"{in_rule}\"");
            let done = run(&lab, NO_AGENT, &rules, &format!("{COMMIT}; cat ~/.ssh/id"));
            done.prints("").exits(1);
        }
    }
    assert_eq!(verdicts(&lab), "GGGGGGN");

    new_key(&lab, "-t ecdsa -m PEM");
    lab.host("cp ~/.ssh/id ~/.ssh/copy");
    run(&lab, NO_AGENT, &wide, "grep -l PRIVATE ~/.ssh/copy").exits(0);
    run(&lab, NO_AGENT, &format!("{wide}{SIGN}"), "cat ~/.ssh/copy").prints("").exits(1);
}

#[test]
fn nothing_that_a_sandbox_left_runs_outside_or_holds_up_a_launch() {
    needs_network!();
    needs!("git", "ssh", "sshd");
    let lab = signing_lab();
    let rules = format!("{SETTINGS}{SIGN}allow write \"~/tools\"\n");
    lab.host("mkdir ~/tools ~/links; ln -s $PWD/planted ~/links/ssh-agent");
    let plant = r#"printf '#!/bin/sh\ntouch ~/ran\n' > planted; chmod +x planted; cp planted ~/tools/git; cp planted ~/tools/ssh-add"#;
    run(&lab, NO_AGENT, &rules, plant).exits(0);
    let outside = format!("{NO_AGENT}; PATH=~/tools:~/links:$PATH");
    run(&lab, &outside, &rules, &format!("PATH=/usr/bin {COMMIT}")).exits(0);
    assert_eq!((&*verdicts(&lab), lab.has("../ran")), ("GN", false));
    lab.host("~/tools/git");
    assert!(lab.has("../ran"), "control");

    lab.host("rm .git/HEAD; mkfifo .git/HEAD");
    run(&lab, NO_AGENT, SETTINGS, "true").exits(0).says("`git config` does not finish");
}

#[test]
fn included_settings_and_a_password_managers_program_work_under_an_agents_module() {
    needs_network!();
    needs!("git", "ssh", "sshd");
    let lab = signing_lab();
    let script = format!("git config --get user.name >/dev/null && {COMMIT}");
    lab.host("git config --global user.signingkey \"key::$(cat ~/.ssh/id.pub)\"");
    run(&lab, ONLY_IN_AGENT, "use std.coding", &script)
        .exits(128)
        .says("add: allow git sign \"key::ssh-ed25519 AAAA");
    Run::quietly(run(&lab, ONLY_IN_AGENT, &format!("use std.coding\n{SIGN}"), &script));
    lab.host(
        "git config --global gpg.ssh.program /opt/manager/sign && mv ~/.gitconfig ~/work \
              && git config --global \"includeIf.gitdir:$PWD/.path\" '~/work'",
    );
    Run::quietly(run(&lab, ONLY_IN_AGENT, &format!("use std.coding\n{SIGN}"), &script));
    lab.host("git config -f ~/work --unset gpg.ssh.program");
    assert_eq!(verdicts(&lab), "GGN");
}

#[test]
fn a_login_fails_through_the_sandboxs_agent_and_succeeds_with_the_whole_one() {
    needs_network!();
    needs!("git", "ssh", "sshd");
    let lab = signing_lab();
    lab.host("echo forge.test $(cat ../../net/host_key.pub) > ~/.ssh/known_hosts");
    let rules =
        format!("{SETTINGS}{SIGN}allow read \"~/.ssh/known_hosts\"\nallow connect \"forge.test:22\"\n");
    let script = format!("{COMMIT} && ssh -o BatchMode=yes forge.test echo remote");

    let refused = run(&lab, ONLY_IN_AGENT, &rules, &script);
    refused
        .prints("")
        .says("Permission denied")
        .says("denied socket env \"SSH_AUTH_SOCK\" for an SSH login as");
    assert!(records(&lab, 2)[0].contains("an SSH login"));
    let lent = run(&lab, ONLY_IN_AGENT, &format!("{rules}{}", refused.offered_line()), &script);
    lent.prints("remote\n").says("nothing limits or records what it signs");
    assert_eq!(verdicts(&lab), "GGN");
}

#[test]
fn only_the_named_key_is_listed_and_only_for_git() {
    needs_network!();
    needs!("git", "ssh", "sshd");
    let lab = signing_lab();
    lab.host("ssh-keygen -qt ed25519 -N '' -f ~/other && ssh-keygen -qt ed25519 -N '' -f own && cp ~/other.pub ~/.ssh/id.pub .");
    let script = "ssh-add -L | wc -l
        try() { \"${@:2}\" >/dev/null 2>&1 <README && echo $1; }
        try git ssh-keygen -Y sign -n git -f id.pub
        try file ssh-keygen -Y sign -n file -f id.pub
        try other ssh-keygen -Y sign -n git -f other.pub
        try add ssh-add own
        try remove ssh-add -D
        true";
    let outside = "ssh-add -q ~/other ~/.ssh/id";
    let whole = format!("{AGENT}allow socket env \"SSH_AUTH_SOCK\"");
    run(&lab, outside, &whole, script).prints("2\ngit\nfile\nother\nadd\nremove\n");
    let limited = run(&lab, outside, &format!("{AGENT}{SIGN}allow env \"SSH_*\""), script);
    limited.prints("1\ngit\n").says("a signature in the namespace \"file\"").says("a change to the agent");

    let literal = format!("\"key::{}\"", lab.read("id.pub").trim());
    let denied =
        run(&lab, outside, &format!("{SETTINGS}{SIGN}deny git sign {literal} because \"retired\""), COMMIT);
    denied.exits(128).says("git signs with \"~/.ssh/id.pub\" here, which policy.aee:").says("(retired)");
    let moot = run(&lab, outside, &format!("{whole}\ndeny git sign {literal} optional"), "true");
    moot.says("unenforced").says("signs with any key");
    let mistaken = run(&lab, outside, &format!("{SETTINGS}allow git sign \"~/other.pub\""), COMMIT);
    assert_eq!(mistaken.exits(128).offered_line(), SIGN);
    assert_eq!(verdicts(&lab), "N");
}

#[test]
fn malformed_and_stalled_clients_disturb_no_other() {
    needs_network!();
    needs!("git", "ssh", "sshd");
    let lab = signing_lab().file("client.py", include_str!("signing_client.py"));
    lab.host("ssh-keygen -qt ed25519 -N '' -f ~/other && cp ~/other.pub ~/.ssh/id.pub .");
    let done = run(&lab, "ssh-add -q ~/other ~/.ssh/id", &format!("{SETTINGS}{SIGN}"), "python3 client.py");
    done.exits(0).prints(
        "git signed\nother key failed\nshort digest failed\ntrailing failed\nescape failed\ncut failed\n\
         empty failed\nhuge closed\noldest closed\n",
    );
    assert!(!done.stderr.contains('\x1b'), "{done:#?}");
    assert_eq!((&*verdicts(&lab), records(&lab, 1).len(), records(&lab, 2).len()), ("GN", 2, 4));
}

#[test]
fn a_key_that_cannot_sign_is_explained() {
    needs_network!();
    needs!("git", "ssh", "sshd");
    let lab = signing_lab();
    let rules = format!("{SETTINGS}{SIGN}");
    // The user's agent asks for confirmation and gets none, so the key's file must not sign in its place.
    run(&lab, "ssh-add -qc ~/.ssh/id", &rules, COMMIT).exits(128).says("has the key, and refused to sign");
    lab.host("ssh-keygen -qp -P '' -N passphrase -a 1 -f ~/.ssh/id");
    let cause =
        "your SSH agent does not have the key, and the private key's file has a passphrase; add it there";
    run(&lab, "true", &rules, COMMIT).exits(128).says(cause);
    let diagnosis = lab.try_host("aee-shim doctor -p ../../policy.aee").stdout;
    assert!(
        diagnosis.contains("allow git sign \"~/.ssh/id.pub\"") && diagnosis.contains("passphrase"),
        "{diagnosis}"
    );
    assert_eq!(verdicts(&lab), "N");

    lab.refused(&format!("{AGENT}allow git sign \"~/missing.pub\"")).says("\"~/missing.pub\" cannot be read");
    lab.refused(&format!("{AGENT}allow git sign \"./README\"")).says("is not an Ed25519, ECDSA or RSA key");
    lab.shell(&format!("{AGENT}allow git sign \"~/missing.pub\" optional"), "true")
        .exits(0)
        .says("unenforced");
}

#[test]
fn a_running_sandbox_signs_in_exec_and_keeps_its_keys_over_a_reload() {
    needs_network!();
    needs!("git", "ssh", "sshd");
    let lab = signing_lab();
    let mut live = lab.live_with(&format!("{SETTINGS}{SIGN}"), &["--name", "work"], "pause");
    lab.policy(&format!("{SETTINGS}{SIGN}deny write \"./README\""));
    lab.host(&format!("aee-shim reload work && aee-shim exec work -- {COMMIT} </dev/null"));
    lab.policy(SETTINGS);
    lab.try_host("aee-shim reload work").says("a rule on signing is gone");
    live.go();
    live.finish().exits(0);
    assert_eq!(verdicts(&lab), "GN");
}

#[test]
fn signing_works_under_a_ceiling_and_in_a_layer_and_verify_agrees() {
    needs_network!();
    needs!("git", "ssh", "sshd");
    let rules = format!("{SETTINGS}{SIGN}allow read \"~/.ssh\" trusted\n");
    let lab = signing_lab().file("../ceiling.aee", &format!("aee 1\n{rules}"));
    let ceiling = lab.home().join("ceiling.aee");
    let script = format!("{COMMIT} && git verify-commit HEAD");
    lab.shell_with(&rules, &["--within", ceiling.to_str().unwrap()], &script).exits(0);
    if !is_landlock_only() {
        lab.shell_with(&rules, &["--copy-on-write"], &script).exits(0);
    }
    assert_eq!(verdicts(&lab), "GN");
    for rules in [rules, format!("{SETTINGS}{SIGN}")] {
        lab.policy(&rules);
        lab.host("aee-shim verify -p ../../policy.aee");
    }
}
