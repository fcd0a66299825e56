//! What `aeepc` makes of `git sign`. `files::signing` runs it.

use crate::support::{AGENT, Lab, needs};

const SIGN: &str = "allow git sign \"~/.ssh/id.pub\"\n";
const LITERAL: &str = "key::ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";

fn policies(files: &[(&str, &str)]) -> Lab {
    files.iter().fold(Lab::new(), |lab, (name, rules)| lab.file(name, &format!("aee 1\n{AGENT}{rules}\n")))
}

#[test]
fn a_key_is_the_same_under_either_file_and_any_comment() {
    let rules = format!(
        "{SIGN}allow git sign \"{LITERAL} laptop\", \"~/old\"\ndeny git sign \"~/old.pub\"\n\
         expect allow git sign \"~/.ssh/id\", \"{LITERAL}\"\nexpect deny git sign \"~/old\", \"~/.ssh/id2.pub\"\n\
         expect deny socket env \"SSH_AUTH_SOCK\""
    );
    let less = "use \"./team.aee\" except \"~/.ssh\"\nexpect deny git sign \"~/.ssh/id.pub\"";
    let lab = policies(&[("all.aee", &rules), ("team.aee", SIGN), ("less.aee", less)]);
    lab.try_host("aeepc check all.aee").exits(0).says("can never allow git sign \"~/old\"");
    lab.host("aeepc check --strict less.aee && aeepc check --strict team.aee && aeepc fmt --check all.aee");
    assert!(lab.host("aeepc explain less.aee 'git sign \"~/.ssh/id.pub\"'").contains(SIGN));
    assert!(
        lab.host("aeepc explain team.aee 'read \"~/.ssh/id\"'").contains("the private half of a signing key")
    );
}

#[test]
fn a_mistake_is_named() {
    for (rule, message) in [
        ("allow git sign \"~/.ssh/*.pub\"", "this must be one file"),
        ("allow git sign \"key::ssh-ed25519\"", "not a public SSH key"),
        ("allow git sing \"~/id\"", "allow git sign \"~/id\""),
        ("ask git sign \"~/id\"", "can wait for approval"),
        ("allow git sign \"~/id\"\nset env \"SSH_AUTH_SOCK\" = \"/run/a\"", "SSH_AUTH_SOCK is also set"),
    ] {
        policies(&[("bad.aee", rule)]).try_host("aeepc check bad.aee").exits(1).says(message);
    }
}

#[test]
fn diff_and_a_ceiling_see_a_new_key_and_a_private_key_that_comes_into_view() {
    let wide = "allow read \"~/.ssh\" trusted\n";
    let lab = policies(&[
        ("none.aee", ""),
        ("public.aee", SIGN),
        ("private.aee", "allow git sign \"~/.ssh/id\""),
        ("other.aee", "allow git sign \"~/.ssh/id2\""),
        ("hidden.aee", &format!("{wide}{SIGN}")),
        ("shown.aee", wide),
    ]);
    for (ceiling, policy, excess) in [
        ("none", "public", Some("git sign \"~/.ssh/id.pub\"")),
        ("public", "other", Some("git sign \"~/.ssh/id2\"")),
        ("hidden", "shown", Some("read \"~/.ssh/id\"")),
        ("public", "private", None),
        ("public", "none", None),
    ] {
        let within = lab.try_host(&format!("aeepc check {policy}.aee --within {ceiling}.aee"));
        within.exits(excess.is_some().into()).says(excess.unwrap_or_default());
    }
    let diff = lab.try_host("aeepc diff none.aee public.aee");
    assert!(format!("{}{}", diff.stdout, diff.stderr).contains("git sign \"~/.ssh/id.pub\""), "{diff:#?}");
}

#[test]
fn exposure_lists_the_key_and_an_export_says_that_it_is_lost() {
    let lab = policies(&[("policy.aee", SIGN)]);
    assert!(
        lab.host("aeepc exposure policy.aee").contains("\"~/.ssh/id.pub\" (policy.aee:3) signs any commit")
    );
    lab.try_host("aeepc export --to oci policy.aee").says("only the shim signs");
    lab.try_host("aeepc export --to kubernetes policy.aee").says("the key or its agent must be in the pod");
}

#[test]
fn init_offers_the_line_only_where_git_signs_with_ssh() {
    needs!("git");
    let lab = Lab::repository("touch ~/signers");
    let init = |setting: &str| {
        lab.host(&format!("git config --global {setting} && rm -f policy.aee && aeepc init --offline"));
        lab.read("policy.aee")
    };
    lab.host("git config --global gpg.ssh.allowedSignersFile '~/signers'");
    assert!(!init("user.signingkey '~/.ssh/id.pub'").contains("git sign"));
    let written = init("gpg.format ssh");
    assert!(
        written.contains(&format!("# {}", SIGN.trim())) && written.contains("allow read \"~/signers\""),
        "{written}"
    );
    assert!(
        init(&format!("user.signingkey '{LITERAL} laptop'"))
            .contains(&format!("# allow git sign \"{LITERAL}\""))
    );
}
