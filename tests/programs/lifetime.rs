//! How a started sandbox begins and ends, and its ports.

use crate::support::{Lab, Live, WORK, eventually, needs_network, serve};

fn is_running(lab: &Lab) -> bool {
    lab.json("ps")["sandboxes"] != serde_json::json!([])
}

#[test]
fn start_keeps_nothing_of_its_callers_open_and_names_what_went_wrong() {
    let lab = Lab::new();
    lab.policy(WORK);
    let start = "aee-shim start -p ../../policy.aee --name box --idle-timeout 60";
    assert_eq!(
        lab.host(&format!("flock lock {start} 7>&1 | cat; flock -n lock echo free")),
        "box: started\nfree\n"
    );
    let again = lab.try_host(&format!("{start} --format json"));
    assert!(again.exits(125).stdout.starts_with(r#"{"ok":false,"error":"a sandbox named box is running"#));
    lab.host(&format!("kill {}", lab.json("ps")["sandboxes"][0]["pid"]));
    eventually("the end", || !is_running(&lab));
    lab.try_host(&format!("{start} --owner 2000000000")).exits(125).says("owner");
}

#[test]
fn a_sandbox_ends_with_its_owner() {
    let lab = Lab::new();
    lab.policy(WORK);
    let script = "aee-shim start -p ../../policy.aee --name box --owner $$ 2>&-; read -r _";
    let owner = Live::start(lab.command("bash").args(["-c", script]));
    lab.host("aee-shim exec box -- sh -c 'flock lock sleep 600 &'");
    eventually("the lock", || lab.try_host("flock -n lock true").status != 0);
    owner.signal("KILL");
    eventually("the end", || !is_running(&lab) && lab.try_host("flock -n lock true").status == 0);
    let log = lab.host("aee-shim log box");
    assert!(log.contains("its owner has gone") && log.ends_with("status 0\n"), "{log}");
}

#[test]
fn an_idle_sandbox_ends_and_a_busy_one_does_not() {
    let lab = Lab::new();
    let sandbox = lab.start("box", WORK, &["--idle-timeout", "3"]);
    sandbox.exec("sleep 4; echo done").exits(0).prints("done\n");
    eventually("the end", || !is_running(&lab));
}

#[test]
fn sandboxes_of_one_policy_each_serve_the_same_port() {
    needs_network!();
    let lab = Lab::new().networked();
    let rules = format!("{WORK}allow listen 3000");
    let all = ["a", "b", "c"].map(|name| {
        let sandbox = lab.start(name, &rules, &[]);
        sandbox
            .exec(&format!("cd /tmp; mkdir www; echo {name} > www/page; {}", serve(3000, "127.0.0.1")))
            .exits(0);
        sandbox
    });
    assert_eq!(all[0].status["ports"], serde_json::json!([{"inside": 3000, "host": 3000}]));
    for (index, sandbox) in all.iter().enumerate() {
        let listed = &lab.json("ps")["sandboxes"][index];
        let (name, port) = (listed["name"].as_str().unwrap(), &listed["ports"][0]["host"]);
        assert_eq!(lab.host(&format!("curl -fsS localhost:{port}/page")), format!("{name}\n"));
        assert!(lab.host("aee-shim ps").contains(&format!("listen 3000: at localhost:{port}")));
        sandbox.exec("curl -fsS localhost:3000/page").prints(&format!("{name}\n"));
    }
}
