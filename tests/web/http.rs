use aee_lab::canary;

use super::{Web, web};
use crate::support::{Lab, Live, Run, needs, needs_network, needs_root};

const GUIDE: &str = "allow http GET, HEAD \"https://echo.test/guide/**\"\n";

#[test]
fn a_denial_is_a_403_whose_line_allows_the_request_and_nothing_leaves_before() {
    let web = web!();
    for (curl, request, trusted) in [
        ("https://ECHO.test./other/a%20b?q=1", "http GET \"https://echo.test/other/a%20b\"", ""),
        ("--http1.1 -d text https://echo.test/guide/", "http POST \"https://echo.test/guide/\"", " trusted"),
    ] {
        let before = web.seen().unwrap();
        let denied = web.run(GUIDE, &format!("curl -s -w '%{{http_code}}' {curl}"));
        denied.prints(&format!("aee: denied {request}; to allow it, add: allow {request}{trusted}\n403"));
        assert_eq!(web.seen().unwrap(), before, "not even a lookup left");
        web.run(&format!("{GUIDE}{}", denied.offered_line()), &format!("curl -s {curl}")).prints("ok\n");
    }
}

fn rules_hold(web: &Web) {
    let rules = format!(
        "{GUIDE}allow http ANY \"https://echo.test/api/*\", \"http://*.test:8081/plain/**\", \"https://203.0.113.10/page\" except \"https://echo.test/api/keys\"
         allow http GET \"https://echo.test/projects/acme%2Fapp\"
         deny http GET \"https://echo.test/guide/private/**\", \"https://echo.test/guide/draft\""
    );
    web.expect(
        &rules,
        &[
            (200, "https://echo.test/guide"),
            (200, "-I https://echo.test/guide/a/b?c=d"),
            (200, "--http1.1 https://echo.test/guid%65/a%2Fb"),
            (200, "-X DELETE https://echo.test/api/one"),
            (200, "http://chat.test:8081/plain/a"),
            (200, "https://echo.test/projects/acme%2fapp"),
            (403, "https://echo.test/guides"),
            (403, "https://echo.test/Guide/a"),
            (403, "https://echo.test/guide%2Fa"),
            (403, "https://echo.test/api/one/two"),
            (403, "https://echo.test/api/one%2Ftwo"),
            (403, "https://echo.test/api/keys"),
            (403, "https://echo.test/api/KEYS"),
            (403, "https://echo.test/guide/private%2Fa"),
            (403, "https://echo.test/guide/PRIVATE/a"),
            (403, "https://echo.test/guide/private;x/a"),
            (403, "https://echo.test/guide/draft/"),
            (403, "-X GET -d text https://echo.test/guide/a"),
            (403, "http://echo.test:443/guide/a"),
            (403, "https://203.0.113.10/other"),
            (403, "https://chat.test/guide/a"),
        ],
    );
    web.run(&rules, "curl -s https://203.0.113.10/page").prints("the page\n");
}

#[test]
fn a_rule_opens_its_own_methods_and_paths_only() {
    rules_hold(&web!());
}

#[test]
fn the_same_holds_on_the_hosts_network_with_programs_and_an_upload_limit() {
    needs_network!();
    needs_root!();
    let web = Web::on(Lab::direct());
    rules_hold(&web);
    programs_are_told_apart(&web);
    uploads_are_bounded(&web);
    a_deny_wins_under_connect(&web);
}

fn a_deny_wins_under_connect(web: &Web) {
    let open = "allow connect \"echo.test:443\", \"203.0.113.10:443\"\n";
    let (post, by_address) = (
        "-d text https://echo.test/admin/a",
        "-k --resolve echo.test:443:203.0.113.10 -d text https://echo.test/admin/a",
    );
    web.expect(open, &[(200, &format!("-k {post}")), (200, by_address)]);
    web.expect(
        &format!("{open}deny http POST \"https://echo.test/admin/**\""),
        &[(403, post), (0, by_address), (200, "-d text https://echo.test/a")],
    );
    web.expect(&format!("{GUIDE}deny connect \"echo.test\""), &[(403, "https://echo.test/guide")]);
    web.expect(&format!("{GUIDE}deny connect \"203.0.113.0/24\""), &[(403, "https://echo.test/guide")]);
}

#[test]
fn connect_covers_every_request_and_a_deny_at_any_layer_wins() {
    a_deny_wins_under_connect(&web!());
}

#[test]
fn the_name_dialled_the_tls_name_and_the_host_header_must_agree() {
    let rules = "allow http GET \"https://*.test/guide/**\"";
    web!().expect(
        rules,
        &[
            (200, "-H 'Host: Echo.test:443' https://echo.test/guide"),
            (403, "-H 'Host: stranger.test' https://echo.test/guide"),
            (403, "--http1.1 -H 'Host: echo.test:8443' https://echo.test/guide"),
            (403, "--http1.1 --request-target https://stranger.test/guide https://echo.test/"),
            (400, "--http1.1 -H 'Host: stranger.test@echo.test' https://echo.test/guide"),
            (0, "--connect-to stranger.test:443:echo.test:443 https://stranger.test/guide"),
        ],
    );
}

#[test]
fn an_inspected_name_does_not_reach_near_addresses_but_localhost_can_be_inspected() {
    let web = web!();
    web.write("www/page", "own\n").unwrap();
    let _own = Live::start(web.command("python3").args(["-um", "http.server", "8080", "-d", "www"]));
    let rules = "allow http GET \"http://loopback.test:8080/page\", \"http://localhost:8080/page\"";
    let lines = [
        "http://loopback.test:8080/page",
        "http://localhost:8080/page",
        "http://127.0.0.1:8080/page",
        "http://localhost:8080/",
    ];
    assert_eq!(web.statuses(rules, &lines), [403, 200, 200, 403]);
}

#[test]
fn a_condition_sees_the_query_headers_and_body_and_what_is_unclear_denies() {
    let rules = r#"allow http GET "https://echo.test/a" when { query.team == "acme" && !(headers has X-Debug) }
        allow http POST "https://chat.test/post" when { body.channel like "C1*" && size < 100 }
        allow http PUT "https://chat.test/file" when { body.path under "./docs" }
        deny http POST "https://chat.test/post" when { body has level && body.level > 2 }"#;
    let json = |body: &str| format!("-H 'Content-Type: application/json' -d '{body}' https://chat.test/post");
    let put = |path: &str| format!("-X PUT --data-urlencode path={path} https://chat.test/file");
    web!().expect(
        rules,
        &[
            (200, "https://echo.test/a?team=acme"),
            (403, "https://echo.test/a"),
            (403, "'https://echo.test/a?team=acme&team=other'"),
            (403, "-H 'x-debug: 1' https://echo.test/a?team=acme"),
            (200, &json(r#"{"channel": "C12", "level": 2}"#)),
            (200, "-d channel=C12 https://chat.test/post"),
            (403, &json(r#"{"channel": "C22"}"#)),
            (403, &json(r#"{"channel": "C12", "level": "3"}"#)),
            (403, &json(r#"{"channel": "C22", "channel": "C12"}"#)),
            (403, &json(r#"{"channel": "C12", "Channel": "C22"}"#)),
            (403, &json(&format!(r#"{{"channel": "C12", "text": "{}"}}"#, "a".repeat(100)))),
            (200, &put("docs/a")),
            (200, &put("$PWD/src/../docs")),
            (403, &put("docs/../src")),
            (403, &put("file:///docs")),
        ],
    );
}

fn programs_are_told_apart(web: &Web) {
    let python =
        |url: &str| format!("python3 -c 'import urllib.request as r; print(r.urlopen(\"{url}\").status)'");
    for (rule, url) in [
        ("http GET \"https://echo.test/a\"", "https://echo.test/a"),
        ("connect \"203.0.113.10:80\"", "http://203.0.113.10/page"),
    ] {
        // python3 is a link.
        let (only, curl) =
            (format!("allow {rule} by \"python3\""), format!("curl -fs -o /dev/null {url}; echo $?"));
        web.run(&only, &python(url)).prints("200\n");
        let other = web.run(&only, &curl);
        assert_ne!(other.says("\"/usr/bin/curl\"").stdout, "0\n");
        let but = format!("allow {rule}\ndeny {rule} by \"python3\"");
        web.run(&but, &format!("{curl}; {}", python(url))).prints("0\n").says("by policy.aee:5");
    }
}

#[test]
fn by_names_the_program_through_links_and_a_denial_names_the_one_seen() {
    let web = web!();
    programs_are_told_apart(&web);
    web.run("allow connect \"a.test:1\" by \"absent\", \"ldd\"", ":")
        .says("\"absent\" matches nothing")
        .says("is a script");
}

fn uploads_are_bounded(web: &Web) {
    let rules = "allow http POST \"https://echo.test/a\"\nallow connect \"203.0.113.10:7001\"\nallow connect udp \"203.0.113.10:7000\"\n";
    let (limited, post) = (format!("{rules}limit upload 100KiB"), |file| {
        format!("-H 'Content-Type: a/b' --data-binary @{file} https://echo.test/a")
    });
    web.host("head -c 40000 /dev/zero > small; head -c 3000000 /dev/zero > large");
    web.expect(rules, &[(200, &post("large"))]);
    web.expect(
        &limited,
        &[(200, &post("small")), (403, &post("large")), (200, &post("small")), (403, &post("small"))],
    );
    web.run(&limited, "curl -s -X POST -T - https://echo.test/a < large")
        .says("reached `limit upload 100KiB` at policy.aee:7");
    assert!(
        web.take_requests()
            .iter()
            .all(|seen| seen["whole"] == false && seen["size"].as_u64() <= Some(102_400))
    );
    let late = canary();
    let raw = format!(
        "cat large > /dev/tcp/203.0.113.10/7001; for n in {{1..99}}; do head -c 1400 small; done > /dev/udp/203.0.113.10/7000; sleep 0.3; printf %1400s {late} > /dev/udp/203.0.113.10/7000; sleep 0.2"
    );
    web.run(&limited, &raw).says("limit upload");
    assert!(!web.seen().unwrap().contains("sink 3000000") && !web.seen().unwrap().contains(&late));
    web.run(rules, &raw);
    crate::support::eventually("both arrive with no limit", || {
        ["sink 3000000", &late].iter().all(|sent| web.seen().unwrap().contains(sent))
    });
}

#[test]
fn an_upload_limit_counts_every_way_out_together() {
    uploads_are_bounded(&web!());
}

#[test]
fn events_pass_as_they_arrive_and_a_broken_reply_looks_broken() {
    let web = web!();
    for (version, secret) in [("--http1.1", ""), ("--http2", super::KEY)] {
        let rules = format!("{secret}allow http GET \"https://echo.test/a/*\"");
        let mut live =
            web.live(&rules, &format!("curl -sN {version} https://echo.test/a/events?until=go{version}"));
        assert_eq!(live.line(), "data: first\n");
        web.write(format!("../../net/go{version}"), "").unwrap();
        live.finish().prints("\ndata: second\n\n").exits(0);
        assert_ne!(web.run(&rules, &format!("curl -s {version} https://echo.test/a/cut")).status, 0);
    }
}

#[test]
fn http2_streams_both_ways_with_trailers_and_each_side_picks_its_version() {
    needs!("node");
    let web = web!();
    let server = r#"const fs = require("fs"), tls = { key: fs.readFileSync("../../net/key.pem"), cert: fs.readFileSync("../../net/leaf.pem") };
        const echo = (stream, headers) => {
          stream.respond({ ":status": 200 }, { waitForTrailers: true });
          stream.on("wantTrailers", () => stream.sendTrailers({ "grpc-status": "0", seen: headers.te }));
          stream.pipe(stream);
        };
        require("http2").createServer().on("stream", echo).listen(8444);
        require("http2").createSecureServer(tls).on("stream", echo).listen(8443, () => console.log("up"));"#;
    let _server = Live::start(web.far_command("node").args(["-e", server]));
    let client = r#"const session = require("http2").connect(process.argv[2]);
        const call = session.request({ ":method": "POST", ":path": "/call", te: "trailers", "content-type": "application/grpc" });
        call.write("one"); call.once("data", () => call.end("two")); call.on("data", (data) => console.log(String(data)));
        call.on("trailers", (trailers) => console.log(trailers["grpc-status"], trailers.seen)); call.on("close", () => session.close());"#;
    web.write("client.js", client).unwrap();
    for with in ["", "with key"] {
        let rules = format!(
            "{}allow http POST \"https://echo.test:8443/call\" {with}",
            if with.is_empty() { "" } else { super::KEY }
        );
        web.run(
            &rules,
            "node client.js https://echo.test:8443; curl -s --http1.1 -d old https://echo.test:8443/call",
        )
        .prints("one\ntwo\n0 trailers\nold");
    }
    web.run("allow http POST \"http://echo.test:8444/call\"", "node client.js http://echo.test:8444")
        .prints("one\ntwo\n0 trailers\n");
}

#[test]
fn many_parsed_bodies_on_one_connection_do_not_starve_each_other() {
    needs!("node");
    let client = r#"const session = require("http2").connect("https://chat.test"), body = JSON.stringify({ to: "a", text: "b".repeat(300000) });
        const post = () => new Promise((done) => session.request({ ":method": "POST", ":path": "/post", "content-type": "application/json" })
          .on("response", (headers) => done(headers[":status"])).end(body).resume());
        Promise.all(Array.from({ length: 40 }, post)).then((all) => { console.log(...new Set(all)); session.close(); });"#;
    let web = web!();
    web.write("client.js", client).unwrap();
    web.run(
        "allow http POST \"https://chat.test/post\" when { body.to == \"a\" }\nlimit time 2m",
        "node client.js",
    )
    .prints("200\n");
}

pub const WEBSOCKET_CLIENT: &str = r#"
import socket, ssl
link = ssl.create_default_context().wrap_socket(socket.create_connection(("echo.test", 443)), server_hostname="echo.test")
link.sendall(b"GET /a/socket HTTP/1.1\r\nHost: echo.test\r\nConnection: keep-alive, Upgrade\r\nUpgrade: WebSocket\r\nSec-WebSocket-Version: 13\r\n"
             b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Extensions: permessage-deflate\r\n\r\n")
file = link.makefile("rb")
print(status := file.readline().split()[1].decode())
while file.readline().strip(): pass
def message():
    text, first = b"", 0
    while first < 128:
        first, size = file.read(2)
        text += file.read(size)
    return text.decode()
if status == "101":
    print(message()); link.sendall(b"\x81\x84\0\0\0\0ping"); print(message())
"#;

#[test]
fn a_websocket_needs_its_own_word() {
    let web = web!();
    web.write("client.py", WEBSOCKET_CLIENT).unwrap();
    let denied = web.run("allow http ANY \"https://echo.test/a/**\"", "python3 client.py");
    denied.prints("403\n").says("allow http WEBSOCKET \"https://echo.test/a/socket\"");
    assert!(web.take_requests().is_empty());
    web.run(&denied.offered_line(), "python3 client.py").shows("101\n/a/socket").shows("\nping\n");
}

#[test]
fn requests_go_through_the_shims_own_proxy_and_a_built_plan_holds_the_same() {
    let web = web!();
    let mut shim = web.shim(GUIDE, &[], "curl -s https://echo.test/guide");
    Run::of(shim.env("HTTPS_PROXY", "http://lab:proxy-password@203.0.113.11:3128")).prints("started\nok\n");
    assert!(web.seen().unwrap().contains("proxy echo.test:443"));
    let built = "aeepc build ../../policy.aee -o ../plan && SSL_CERT_FILE=../../net/cert.pem aee-shim run -p ../plan -- curl -s https://echo.test/guide https://echo.test/b";
    web.try_host(built).shows("ok\naee: denied http GET");
    web.try_host("aee-shim doctor -p ../plan")
        .exits(0)
        .shows("allow http GET, HEAD \"https://echo.test/guide/**\"");
}

#[test]
fn each_request_is_in_the_audit_log_as_explain_would_judge_it() {
    let web = web!();
    let rules = format!("{GUIDE}deny http GET \"https://echo.test/guide/b\" because \"stale\"");
    let script = "curl -s https://echo.test/guide/a?private https://echo.test/guide/b; curl -s -X PUT https://echo.test/%1b[2J -g; curl -s -X PUT https://echo.test/c";
    Run::of(&mut web.shim(&rules, &["--audit", "../log"], script)).started();
    let events: Vec<_> = web
        .events("../log")
        .into_iter()
        .filter(|event| event["class_uid"] == 4002 && event["action_id"] != 3)
        .collect();
    let brief = |event: &serde_json::Value| {
        (
            event["activity_id"].as_u64().unwrap(),
            event["action_id"].as_u64().unwrap(),
            event["unmapped"]["aee"]["rule"].as_str().unwrap().to_owned(),
        )
    };
    let expected = [(3, 1, "policy.aee:4"), (3, 2, "policy.aee:5"), (7, 2, "default"), (7, 2, "default")];
    assert_eq!(
        events.iter().map(brief).collect::<Vec<_>>(),
        expected.map(|(activity, action, rule)| (activity, action, rule.to_owned()))
    );
    assert_eq!(events[0]["http_request"]["url"]["url_string"], "https://echo.test/guide/a");
    for event in events {
        let explained = Run::of(web.command("aeepc").args([
            "explain",
            "../../policy.aee",
            event["unmapped"]["aee"]["request"].as_str().unwrap(),
        ]))
        .ok();
        assert_eq!(explained.starts_with("allow"), event["action_id"] == 1, "{event}");
    }
}

#[test]
fn a_parameter_in_both_the_query_and_the_body_is_given_twice() {
    let web = web!();
    let rules = r#"allow http POST "https://chat.test/body" when { body.channel == "C1" && !(body has files) }
        allow http POST "https://chat.test/query" when { query.channel == "C1" }
        allow http POST "https://chat.test/both" when { body.channel == "C1" && !(query has channel) && query.page == "1" && !(body has page) }
        allow http POST "https://chat.test/deny"
        deny http POST "https://chat.test/deny" when { query has force }"#;
    web.expect(
        rules,
        &[
            (200, "-d channel=C1 https://chat.test/body?other=1"),
            (403, "-d channel=C1 https://chat.test/body?channel=C2"),
            (403, "-d channel=C1 'https://chat.test/body?a=1;CHANNEL[]=C2'"),
            (403, r#"--json '{"channel": "C1"}' https://chat.test/body?%63hannel=C2"#),
            (403, "-d channel=C1 https://chat.test/body?files=1"),
            (200, "-d text=channel https://chat.test/query?channel=C1"),
            (403, "-d channel=C2 https://chat.test/query?channel=C1"),
            (403, r#"--json '{"channel": 2}' https://chat.test/query?channel=C1"#),
            (403, "-F channel=C2 https://chat.test/query?channel=C1"),
            (403, "-H 'Content-Encoding: gzip' -d packed https://chat.test/query?channel=C1"),
            (200, "-d channel=C1 https://chat.test/both?page=1"),
            (200, "-d other=1 https://chat.test/deny"),
            (403, "-d force=1 https://chat.test/deny"),
        ],
    );
    let policy = web.policy(rules).display().to_string();
    let verdict =
        |query| web.verdict(&policy, &format!("http POST \"https://chat.test/query?channel=C1\" {query}"));
    assert_eq!([verdict(""), verdict("when { body.channel == \"C2\" }")], ["allow", "deny"]);
}

#[test]
fn a_deny_or_an_exception_with_no_wildcard_covers_what_is_beneath_it() {
    let web = web!();
    for rules in [
        "allow http ANY \"https://echo.test/**\"\ndeny http ANY \"https://echo.test/v1/admin\"",
        "allow http ANY \"https://echo.test/**\"\ndeny http ANY \"https://echo.test/v1/admin/\"",
        "allow http ANY \"https://echo.test/**\" except \"https://echo.test/v1/admin\"",
    ] {
        let cases = [
            (403, "admin"),
            (403, "admin/"),
            (403, "admin/users/7"),
            (403, "admin%2Fusers"),
            (200, "administrators"),
        ];
        let urls = cases.map(|(status, path)| (status, format!("https://echo.test/v1/{path}")));
        web.expect(rules, &urls.each_ref().map(|(status, url)| (*status, url.as_str())));
    }
    let exact = "allow http GET \"https://echo.test/**\"\ndeny http GET \"https://echo.test/a\" except \"https://echo.test/a/*/**\"";
    web.expect(exact, &[(403, "https://echo.test/a"), (200, "https://echo.test/a/b")]);
}
