//! What `aee-shim report` says of a push and of a model's turns.

use super::{KEY, web};
use crate::support::Run;

#[test]
fn a_report_has_the_pushed_commit_the_tokens_and_the_secrets_name() {
    let web = web!().with_forge();
    let rules = format!(
        "{KEY}allow git fetch, push \"https://forge.test/acme/app\" with key\nallow model \"https://chat.test/v1\""
    );
    let script = r#"git commit -q --allow-empty -m second; git push -q origin HEAD:refs/heads/new; git rev-parse HEAD
        for turn in 1 2; do curl -so /dev/null --json '{"model": "m"}' https://chat.test/v1/messages; done"#;
    let commit = Run::of(&mut web.shim(&rules, &["--audit", "../log"], script)).started().ok();
    let text = web.host("aee-shim report ../log --html ../page");
    for expected in [
        &format!("refs/heads/new created at {}", &commit[..12]),
        "secrets  key",
        "m: 2 turns; tokens 80 in (50 cached), 40 out",
        "2 requests; status 200 ×2",
    ] {
        assert!(text.contains(expected), "{expected}: {text}");
    }
    assert!(!text.contains(&web.token) && !web.read("../page").contains(&web.token));
}
