//! A company's network: tinyproxy is the way out, it alone knows some names, and the sites have a private authority.

use super::{KEY, Web, web};
use crate::support::{Live, Run, eventually, needs};

const PROXY: &str = "http://staff:pass%2Dword@203.0.113.11:8888";

fn tinyproxy(web: &Web) -> Live {
    let settings = "Port 8888\nBasicAuth staff pass-word\nLogFile \"proxy.log\"\nLogLevel Connect\n";
    web.write("../../net/proxy.conf", settings).unwrap();
    web.write("../../net/proxy.hosts", "203.0.113.10 behind.example\n").unwrap();
    let script =
        "echo starting; cd ../../net; mount --bind proxy.hosts /etc/hosts; exec tinyproxy -dc proxy.conf";
    let proxy = Live::start(web.far_command("unshare").args(["-rm", "bash", "-c", script]));
    eventually("the proxy is up", || web.try_host(": < /dev/tcp/203.0.113.11/8888").status == 0);
    proxy
}

#[test]
fn inspected_and_plain_traffic_goes_through_a_real_proxy_after_it_is_decided() {
    needs!("tinyproxy", "git");
    let web = web!().with_forge();
    let proxy = tinyproxy(&web);
    let rules = format!(
        "{KEY}allow git push \"https://forge.test/acme/app\" refs \"refs/heads/agent/**\" with key
         allow http GET \"https://echo.test/a\", \"https://chat.test/a\"\nallow connect \"behind.example:80\"\nallow env \"*\""
    );
    let run = |variable: &str, proxy: &str, script: &str| {
        Run::of(
            web.shim(&rules, &[], script)
                .env(variable, proxy)
                .env("NO_PROXY", "localhost, .other.test,chat.test"),
        )
        .started()
    };
    let tunnels = || {
        let log = web.read("../../net/proxy.log");
        let targets = log.lines().filter_map(|line| line.split_once("): CONNECT ")?.1.split(' ').next());
        targets.map(str::to_owned).collect::<std::collections::BTreeSet<_>>()
    };

    let script = "git push -q origin HEAD:refs/heads/agent/a; curl -s https://echo.test/a https://chat.test/a http://behind.example/page
                  curl -sf https://stranger.test; env | grep -c word";
    for variable in ["HTTPS_PROXY", "https_proxy"] {
        run(variable, PROXY, script)
            .prints("ok\nok\nthe page\n0\n")
            .says("denied connect \"stranger.test:443\"");
    }
    let named =
        web.shim("allow env \"HTTPS_PROXY\"", &[], "echo $HTTPS_PROXY").env("HTTPS_PROXY", PROXY).output();
    assert!(named.unwrap().stdout.ends_with(b"8888\n"), "a rule that names the variable passes it");
    assert_eq!(web.refs("acme/app"), "heads/agent/a first\nheads/main first\n");
    assert_eq!(Vec::from_iter(tunnels()), ["behind.example:80", "echo.test:443", "forge.test:443"]);
    assert!(!web.read("../../net/proxy.log").contains(&web.token));

    // The site's certificate is checked through the tunnel too.
    let fetch = "curl -sk -o /dev/null -w '%{http_code}' https://echo.test/a";
    web.take_requests();
    let untrusting =
        Run::of(web.shim(&rules, &[], fetch).env("HTTPS_PROXY", PROXY).env_remove("SSL_CERT_FILE"));
    untrusting.shows("502").says("does not trust");
    let refused = run("HTTPS_PROXY", "http://staff:wrong-word@203.0.113.11:8888", fetch);
    assert!(!refused.prints("502").says("HTTPS_PROXY").stderr.contains("wrong-word"));
    drop(proxy);
    eventually("the proxy is down", || web.try_host(": < /dev/tcp/203.0.113.11/8888").status != 0);
    run("HTTPS_PROXY", PROXY, fetch).prints("502").says("HTTPS_PROXY");
    assert!(web.take_requests().is_empty());
    run("UNUSED", PROXY, fetch).prints("200");
}

#[test]
fn a_rule_on_addresses_is_held_or_called_unenforced_where_only_the_proxy_resolves() {
    needs!("tinyproxy");
    let web = web!();
    let _proxy = tinyproxy(&web);
    let run = |rules: &str, flags: &[&str]| {
        Run::of(web.shim(rules, flags, "curl -sf http://behind.example/page").env("HTTPS_PROXY", PROXY))
            .started()
    };
    let (allow, page) = ("allow connect \"behind.example:80\"", "the page\n");
    for rules in [
        format!("{allow}\ndeny connect \"203.0.113.0/24\""),
        format!("{allow}\nask connect \"203.0.113.10:80\""),
        format!("{allow} except \"203.0.113.10\""),
    ] {
        run(&rules, &[]).prints("").says("only the proxy can resolve that name");
        run(&format!("{rules} optional"), &[]).prints(page).says("unenforced: policy.aee");
        run(&rules, &["--best-effort"]).prints(page).says("unenforced: policy.aee");
    }
    let inspected = "allow http GET \"http://behind.example/**\"\ndeny connect \"203.0.113.10\"";
    assert!(!run(inspected, &[]).says("only the proxy can resolve that name").stdout.contains(page));
    for elsewhere in
        ["\"203.0.113.10:22\"", "\"0.0.0.0/0\" except \"behind.example\"", "udp \"203.0.113.10\""]
    {
        assert_eq!(run(&format!("{allow}\ndeny connect {elsewhere}"), &[]).quietly(), page);
    }
    run("allow connect \"*.example:80\"", &[])
        .prints(page)
        .says("unenforced: the check that keeps a wildcard");
}
