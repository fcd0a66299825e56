//! `aee-shim learn`, on files, variables and system calls.

use crate::support::{Lab, Run, needs};

/// Returns the policy, having checked it and run the script under it with the same output.
#[track_caller]
pub fn learn(lab: &Lab, variables: &str, script: &str) -> String {
    lab.write("job.sh", format!("set -e\n{script}")).unwrap();
    let shim = |words: &str| lab.try_host(&format!("{variables} aee-shim {words} -- bash job.sh"));
    let (first, policy) = (shim("learn -o ../learnt.aee").ok(), lab.read("../learnt.aee"));
    let again = shim("run -p ../learnt.aee");
    assert_eq!((again.status, &again.stdout), (0, &first), "{policy}{again:#?}");
    lab.host("aeepc check ../learnt.aee");
    policy
}

pub fn rules(policy: &str) -> Vec<&str> {
    policy.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).skip(3).collect()
}

#[test]
fn a_thousand_files_become_a_directory_and_the_rest_stays_closed() {
    let lab = Lab::new()
        .file("../data/other/file", "")
        .file("../results/.keep", "")
        .file("../private", "")
        .file(".env", "");
    lab.host(r"mkdir -p ~/data/set/{0..9} ~/.tools/v1/{bin,lib}; touch ~/data/set/{0..9}/{0..99}; ln -s v1 ~/.tools/current
        printf '#!/bin/sh\n. ~/.tools/v1/lib/a; . ~/.tools/v1/lib/b; echo ran' > ~/.tools/v1/bin/tool; chmod +x ~/.tools/v1/bin/tool; touch ~/.tools/v1/lib/{a,b}");
    let script = "cat ~/data/set/*/* | wc -c > ~/results/count; ~/.tools/current/bin/tool; mkdir -p ~/.npm/x; t=$(mktemp); rm $t; echo $MODE";
    let policy = learn(&lab, "MODE=fast UNUSED=1", script);
    let expected = [
        r#"allow write "~/results""#,
        r#"allow read "~/data/set", ".""#,
        r#"allow exec "~/.tools""#,
        r#"cache "~/.npm""#,
        r#"deny read "./.env""#,
        r#"allow env "MODE""#,
    ];
    assert_eq!(rules(&policy), expected, "{policy}");
}

#[test]
fn secrets_are_left_as_comments() {
    let lab = Lab::new()
        .file("../.ssh/id_ed25519", "key")
        .file("../.aws/credentials", "key")
        .file("../.npmrc", "//a.test/:_authToken=key");
    let script = "cat ~/.ssh/id_ed25519 ~/.aws/credentials ~/.npmrc; echo $API_TOKEN";
    assert_eq!(
        lab.host(&format!("API_TOKEN=key aee-shim learn -o learnt.aee -- sh -c '{script}'"))
            .matches("key")
            .count(),
        4
    );
    let policy = lab.read("learnt.aee");
    assert_eq!(rules(&policy), [r#"allow read ".""#]);
    for offered in [
        r#"# allow read "~/.ssh""#,
        r#"# allow read "~/.aws""#,
        r#"# allow read "~/.npmrc""#,
        r#"# allow env "API_TOKEN""#,
    ] {
        assert!(policy.contains(offered), "{policy}");
    }
    lab.try_host(&format!("API_TOKEN=key aee-shim run -p learnt.aee -- sh -c '{script}'")).prints("\n");
}

#[test]
fn secrets_behind_links_or_beside_settings_and_directories_only_looked_at_stay_closed() {
    let lab = Lab::new()
        .file("../dotfiles/ssh/deploy", "KEY")
        .file("../papers/tax", "KEY")
        .file("../.config/app/credentials.json", "KEY");
    lab.host("ln -s dotfiles/ssh ../.ssh; touch ~/.config/app/{a,b,c}");
    let script = "cat ~/.config/app/{a,b,c}; cd ~/papers; cat ~/.ssh/deploy >/dev/null || :; : $DB_PASS";
    learn(&lab, "DB_PASS=KEY", script);
    let reach =
        "cat ~/.ssh/deploy ~/dotfiles/ssh/deploy ~/papers/tax ~/.config/app/credentials.json; echo $DB_PASS";
    lab.try_host(&format!("DB_PASS=KEY aee-shim run -p ../learnt.aee -- sh -c '{reach}'")).prints("\n");
}

#[test]
fn new_outputs_in_the_home_are_granted_so_that_they_are_not_lost() {
    let lab = Lab::new();
    learn(&lab, "", "mkdir -p ~/results/today; echo run | tee -a ~/report >> ~/results/today/log");
    assert_eq!([lab.read("../report"), lab.read("../results/today/log")], ["run\nrun\n"; 2]);
}

#[test]
fn a_build_a_system_call_and_odd_names_run_again() {
    needs!("make", "cc", "unshare");
    let lab = Lab::repository("echo 'int main() {}' > main.c").file("../odd \"*\" place/line\nbreak", "text");
    let policy =
        learn(&lab, "", "make -Bs main; ./main; git status -s main.c; unshare -U true; cat ~/odd*/*");
    assert!(
        rules(&policy).contains(&"allow syscall unshare") && policy.contains(r#""~/odd \"\*\" place""#),
        "{policy}"
    );
}

#[test]
fn a_base_is_used_not_repeated_and_its_denies_hold() {
    let lab = Lab::new().file("../a/file", "a").file("../b/file", "b").file("../c/file", "c");
    lab.write("base.aee", "aee 1\nuse std.agent\nallow read \"~/a\"\ndeny read \"~/c\"").unwrap();
    lab.try_host("aee-shim learn -o learnt.aee -p base.aee -- cat ../a/file ../b/file ../c/file")
        .exits(1)
        .prints("ab")
        .says("by base.aee:4");
    assert!(
        lab.read("learnt.aee").ends_with("use \"./base.aee\"\n\nallow read \"~/b/file\"\n"),
        "{}",
        lab.read("learnt.aee")
    );
    let refused = |words: &str| {
        Run::of(lab.command("aee-shim").arg("learn").args(words.split(' ')))
            .exits(125)
            .prints("")
            .stderr
            .clone()
    };
    assert!(refused("-o base.aee -p base.aee -- echo ran").contains("name a new file"));
    assert!(refused("-o no/where.aee -- echo ran").contains("cannot write"));
}

#[test]
fn learning_again_keeps_a_policy_that_was_edited() {
    let lab = Lab::new();
    let first = learn(&lab, "", "echo ran");
    learn(&lab, "", "echo ran");
    assert!(!lab.has("../learnt.aee.~1~"));

    lab.host("echo 'limit time 1h' >> ../learnt.aee; chmod 600 ../learnt.aee");
    assert_eq!(learn(&lab, "", "echo ran"), first);
    assert_eq!(lab.read("../learnt.aee.~1~"), first + "limit time 1h\n");
    assert_eq!(lab.host("stat -c %a ../learnt.aee*"), "600\n600\n");
}
