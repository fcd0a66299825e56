//! Rules judge the file reached, and a link that a sandbox could have planted widens nothing.

use crate::support::{Lab, WORK};

#[test]
fn a_granted_link_works_at_its_own_name() {
    let lab = Lab::new().file("../store/git/config", "mine").file("../store/other", "hidden");
    lab.host("ln -s store/git/config ~/.gitconfig; ln -s ~/store/git ~/.linked");
    lab.shell(
        &format!("{WORK}allow read \"~/.gitconfig\", \"~/.linked/config\""),
        "cat ~/.gitconfig ~/.linked/config ~/store/other",
    )
    .prints("minemine");
}

#[test]
fn an_allow_that_leaves_a_writable_place_through_a_link_refuses_to_start() {
    let lab = Lab::new().file("../.ssh/id", "key").file("../shared/file", "").file("inside/id", "fine");
    lab.host("ln -s ~/.ssh out; ln -s ~/.ssh ~/shared/out; ln -s inside stays");
    lab.refused("use std.base\nallow read \"./out\"").says("\"./out\" is a link").says("\"~/.ssh\"");
    lab.refused(&format!("{WORK}allow read \"./out/id\""));
    lab.refused(&format!("{WORK}allow read \"~/shared/out\"\nallow write \"~/shared\""));
    lab.refused(&format!("{WORK}cache \"./out\""));
    lab.shell("use std.base\nallow read \"./stays\"", "cat stays/id").prints("fine");
}

#[test]
fn a_link_that_a_wildcard_matches_widens_nothing() {
    let lab = Lab::new().file("../.ssh/id", "key").file("docs/page", "page");
    lab.host("ln -s ~/.ssh/id docs/planted");
    lab.shell("use std.base\nallow read \"./docs/*\"", "cat docs/page docs/planted ~/.ssh/id").prints("page");
}

#[test]
fn a_deny_covers_a_link_and_its_target() {
    let after = |rule: &str| {
        let lab = Lab::new().file("real/value", "secret\n");
        lab.host("ln -s real/value .env");
        let run =
            lab.shell(&format!("{WORK}{rule}"), "cat .env real/value; echo more >> real/value; rm .env");
        (run.stdout, lab.read("real/value"), lab.has(".env"))
    };
    assert_eq!(after(""), ("secret\nsecret\n".into(), "secret\nmore\n".into(), false), "control");
    assert_eq!(after("deny read \"./**/.env\""), (String::new(), "secret\n".into(), true));
    assert_eq!(after("deny write \"./.env\""), ("secret\nsecret\n".into(), "secret\n".into(), true));
}

#[test]
fn an_exception_that_is_a_link_lifts_nothing() {
    let lab = Lab::new().file(".env", "secret");
    lab.host("ln -s .env .env.example");
    lab.shell(WORK, "cat .env.example").prints("secret");
    lab.shell(
        &format!("{WORK}deny read \"./**/.env*\" except \"./**/.env.example\""),
        "cat .env .env.example",
    )
    .prints("");
}

#[test]
fn the_workspace_is_also_there_under_the_name_that_the_caller_uses() {
    let lab = Lab::new().file("file", "text");
    lab.try_host("ln -s project ~/short; cd ~/short; aee-shim run -- cat $PWD/file").prints("text");
}

#[test]
fn links_in_a_circle_do_not_hold_up_the_launch() {
    let lab = Lab::new();
    lab.host("ln -s . self; ln -s a b; ln -s b a");
    assert_eq!(
        lab.shell(&format!("{WORK}deny read \"./**/self/**/x\", \"./a\"\nallow read \"./b\""), "echo fine")
            .ok(),
        "fine\n"
    );
}

#[test]
fn a_link_left_in_a_cache_cannot_redirect_a_later_mount() {
    let lab = Lab::new().file("../.tool/settings/file", "");
    let cache = format!("{WORK}cache \"~/.tool\"\n");
    lab.shell(&cache, "ln -s $PWD ~/.tool/settings").ok();
    lab.refused(&format!("{cache}allow read \"~/.tool/settings/file\"")).says("a link");
    assert!(!lab.has("file"));
}
