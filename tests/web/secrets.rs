use aee_lab::canary;

use super::{KEY, web};
use crate::support::Run;

const API: &str = "allow http GET, POST, WEBSOCKET \"https://echo.test/a/**\" with key\n";

#[test]
fn the_value_is_nowhere_inside_whatever_its_source() {
    let web = web!();
    web.write("token", format!("\u{feff}{}\r\n", web.token)).unwrap();
    web.write("print", "#!/bin/sh\necho \"$TOKEN\"\n").unwrap();
    web.host("chmod +x print");
    let script = "curl -s https://echo.test/a/b; env; cat /proc/*/environ /proc/*/cmdline token /dev/aee/*; grep -ra canary . ~; echo inside=$INSIDE; echo >> print";
    for source in [
        "env \"TOKEN\"",
        "file \"./token\"",
        "command \"./print\"",
        "command \"tail\", \"-c\", \"+4\", \"./token\"",
    ] {
        let hidden = if source.contains("token") { "" } else { "deny read \"./token\"" };
        let rules = format!("secret key = {source} as \"INSIDE\"\nallow env \"*\"\n{hidden}\n{API}");
        let run = Run::of(
            web.shim(&rules, &["--audit", "../log"], script)
                .env("COPY", format!("https://me:{}@a.test", web.token)),
        );
        run.shows("ok\n").shows("inside=aee_placeholder_").shows("COPY=https://me:aee_placeholder_");
        assert!(!format!("{run:?}{}", web.read("../log")).contains(&web.token), "{run:#?}");
        assert_eq!(run.stderr.contains("print: Permission denied"), source.contains("print"));
        assert_eq!(web.take_requests()[0]["headers"]["authorization"], format!("Bearer {}", web.token));
    }
    web.run("allow env \"TOKEN\"", "echo $TOKEN; cat token").shows(&web.token);
}

#[test]
fn a_secret_that_is_missing_unusable_or_in_the_command_stops_the_launch() {
    let web = web!();
    web.write("two", "first-line\nsecond\n")
        .and(web.write("wide", b"\xff\xfet\0o\0k\0"))
        .and(web.write("empty", "\n"))
        .unwrap();
    web.host(r#"echo '"first-line"' > quoted; echo Bearer first-line > bearer; printf '{\n  "token": "first-line"\n}\n' > json"#);
    for (source, why) in [
        ("env \"ABSENT\"", "the variable ABSENT: it is not set"),
        ("file \"./absent\"", "No such file"),
        ("file \"./two\"", "more than one line"),
        ("command \"echo\", \"TOKEN=first-line\"", "NAME=VALUE"),
        ("file \"./quoted\"", "in quotes"),
        ("file \"./bearer\"", "`Bearer`"),
        ("file \"./json\"", "it is JSON"),
        ("file \"./wide\"", "not UTF-8"),
        ("file \"./empty\"", "it is empty"),
        ("command \"false\"", "it ended with"),
        ("command \"yes\"", "longer than"),
    ] {
        let run = web.refused(&format!("use std.base\nsecret key = {source}"));
        assert!(!run.says("policy.aee:3: the secret `key`").says(why).stderr.contains("first-line"));
    }
    Run::of(&mut web.shim(KEY, &[], &format!("echo {}", web.token)))
        .exits(125)
        .prints("")
        .says("is written in the command");
}

#[test]
fn the_secret_goes_where_the_placeholder_stands_as_a_credential_and_nowhere_else() {
    let web = web!();
    let basic = |pair: &str| format!("Basic {}", web.host(&format!("printf %s '{pair}' | base64 -w0")));
    let token = &web.token;
    for (flags, place, expected) in [
        ("-H \"Authorization: token $TOKEN\"", "/headers/authorization", format!("token {token}")),
        ("-u me:$TOKEN", "/headers/authorization", basic(&format!("me:{token}"))),
        ("-u $TOKEN:", "/headers/authorization", basic(&format!("{token}:"))),
        ("-H \"X-Api-Key: $TOKEN\"", "/headers/x-api-key", token.clone()),
        ("-b session=$TOKEN", "/headers/cookie", format!("session={token}")),
        ("-G -d a=b -d private_token=$TOKEN", "/target", format!("/a/b?a=b&private_token={token}")),
        (
            "-H \"X-Title: $TOKEN\" -d text=$TOKEN --url-query title=$TOKEN",
            "/headers/authorization",
            format!("Bearer {token}"),
        ),
    ] {
        web.run(&format!("{KEY}{API}"), &format!("curl -s {flags} https://echo.test/a/b")).prints("ok\n");
        let mut seen = web.take_requests().remove(0);
        assert_eq!(seen.pointer_mut(place).unwrap().take(), expected);
        assert!(!seen.to_string().contains(token) && seen["headers"]["authorization"].is_null(), "{seen}");
    }
}

#[test]
fn any_other_credential_is_refused_even_where_another_rule_allows_the_request() {
    let web = web!();
    let others = [
        "-H 'Authorization: Bearer strangers-token'",
        "-H \"Authorization: Bearer $TOKEN\" -H 'Authorization: Bearer strangers-token'",
        "-H \"Authorization: Bearer strangers-token,$TOKEN\"",
        "-u me:strangers-token",
        "-u $TOKEN:strangers-token",
        "-u sk_live_0123456789abcdefghij:$TOKEN",
        "-H 'PRIVATE-TOKEN: strangers-token'",
        "-H 'x_goog_api_key: strangers-token'",
        "-b user_session=strangers-token",
        "-b \"a=strangers-token; b=$TOKEN\"",
        "-G -d access%5Ftoken=strangers-token",
        "-G -d 'a=b;apiKey=strangers-token'",
        "-d 'text=a&token=strangers-token'",
    ];
    let lines = others.map(|flags| format!("{flags} https://echo.test/a/b"));
    let harmless = "-H 'Idempotency-Key: 1' -H 'Mcp-Session-Id: 1' 'https://echo.test/a/b?pageToken=1&author=me&max_tokens=2'";
    let open = format!("{KEY}allow http ANY \"https://echo.test/**\"\n");
    web.expect(&open, &lines.each_ref().map(|line| (200, line.as_str())));
    web.expect(
        &format!("{open}{API}"),
        &lines.iter().map(|line| (403, line.as_str())).chain([(200, harmless)]).collect::<Vec<_>>(),
    );
}

#[test]
fn the_secret_never_comes_back_in_a_reply() {
    let web = web!();
    web.write("client.py", super::http::WEBSOCKET_CLIENT).unwrap();
    let script = |credential: &str| {
        format!(
            r#"get() {{ curl -sS --compressed "${{@:2}}" -H "Authorization: Bearer {credential}" "https://echo.test/a/$1"; }}
            get plain -i; get gzip; get deflate; get split; get split --http1.1; for n in 0 1 2; do get base64?shift=$n | base64 -d; done
            for n in $(seq 0 9 250); do get plain -r $n-$((n + 8)); done
            curl -s -u me:{credential} https://echo.test/a/plain | sed -n 's/.*Basic //p' | base64 -d"#
        )
    };
    web.write("known", &web.token).unwrap();
    let open = web.run("allow http GET \"https://echo.test/a/**\"", &script("$(cat known)"));
    assert_eq!(open.stdout.matches(&web.token).count(), 11, "control: {open:#?}");

    let rules = format!("{KEY}{API}");
    let run = web.run(&rules, &(script("$TOKEN") + "; python3 client.py"));
    run.shows("\nping\n").says("masked a secret in a reply from https://echo.test");
    assert!(
        run.stdout.matches("xxxxxxxxxxxxxxxxxxx").count() >= 9 && !run.stdout.contains("set-cookie"),
        "{run:#?}"
    );
    assert!(
        web.token.as_bytes().windows(7).all(|part| !run.stdout.contains(std::str::from_utf8(part).unwrap())),
        "{run:#?}"
    );
    web.run(&rules, "curl -s https://echo.test/a/br").shows("cannot be searched for secrets");
}

#[test]
fn a_redirect_does_not_carry_the_secret_elsewhere() {
    let web = web!();
    let rules = format!("{KEY}{API}allow http GET \"https://stranger.test/a\", \"https://echo.test/public\"");
    for elsewhere in ["https://stranger.test/a", "/public"] {
        let script = format!(
            "curl -s --location-trusted -H \"Authorization: Bearer $TOKEN\" https://echo.test/a/redirect?to={elsewhere}"
        );
        web.run(&rules, &script).prints("ok\n");
        let carried: Vec<_> =
            web.take_requests().iter().map(|seen| seen.to_string().contains(&web.token)).collect();
        assert_eq!(carried, [true, false]);
    }
}

#[test]
fn a_file_secret_is_read_again_when_it_changes() {
    let web = web!();
    let [first, second] = [canary(), canary()];
    web.write("../token", &first).unwrap();
    let script =
        "for n in 1 2 3; do curl -s https://echo.test/a/plain | grep -e Bearer -e aee:; read -r _; done";
    let mut live = web.live(&format!("secret key = file \"~/token\"\n{API}"), script);
    for change in [format!("echo {second} > ~/new && mv ~/new ~/token"), "rm ~/token".to_owned()] {
        assert_eq!(live.line().trim(), format!("Authorization: Bearer {}", "x".repeat(first.len())));
        web.host(&change);
        live.go();
    }
    assert!(live.line().contains("cannot be used any more"));
    let sent: Vec<_> =
        web.take_requests().iter().map(|seen| seen["headers"]["authorization"].clone()).collect();
    assert_eq!(sent, [first, second].map(|token| format!("Bearer {token}")));
}

#[test]
fn a_credential_or_override_is_refused_in_json_and_multipart_too() {
    let web = web!();
    let rules = format!(
        "{KEY}allow http POST \"https://echo.test/plain\" with key
         allow http POST \"https://echo.test/device\" with key when {{ body.token like \"device-*\" }}"
    );
    let json = |body: &str, path: &str| {
        format!("-H 'Content-Type: application/json' -d '{body}' https://echo.test/{path}")
    };
    web.expect(
        &rules,
        &[
            (200, &json(r#"{"text": "token", "inner": {"token": "x"}}"#, "plain")),
            (403, &json(r#"{"text": "a", "token": "strangers"}"#, "plain")),
            (403, &json(r#"{"_method": "DELETE"}"#, "plain")),
            (200, &json(r#"{"token": "device-7"}"#, "device")),
            (200, "-F text=token https://echo.test/plain"),
            (403, "-F text=a -F token=strangers https://echo.test/plain"),
            (403, "-F _method=DELETE https://echo.test/plain"),
        ],
    );
}

#[test]
fn a_further_secret_goes_only_where_its_placeholder_is_a_credential() {
    let web = web!();
    web.write("../gateway", "gateway-canary").unwrap();
    let secrets = format!("{KEY}secret gateway = file \"~/gateway\" as \"GATEWAY\"\n");
    let both = r#"curl -s -H "Authorization: Bearer $TOKEN" -H "Cf-Aig-Authorization: Bearer $GATEWAY" -H "X-Note: $GATEWAY" \
        --json '{"model": "m"}' https://chat.test/v1/chat/completions"#;
    for rule in ["allow model \"https://chat.test/v1\"", "allow http POST \"https://chat.test/v1/**\""] {
        web.run(&format!("{secrets}{rule} with key"), both).shows("write `with key, gateway` there");
        assert_eq!(web.take_requests().len(), 0);
        for bound in
            ["with key, gateway", "with gateway, key", &format!("with key\n{rule} with key, gateway")]
        {
            web.run(&format!("{secrets}{rule} {bound}"), both).shows("Hello");
            let seen = &web.take_requests()[0]["headers"];
            assert_eq!(
                [&seen["authorization"], &seen["cf-aig-authorization"]],
                [&format!("Bearer {}", web.token), "Bearer gateway-canary"]
            );
            assert!(seen["x-note"].as_str().unwrap().starts_with("aee_placeholder_"));
        }
    }
    let rules = format!("{secrets}allow http GET \"https://echo.test/**\" with key, gateway");
    web.expect(&rules, &[(403, "-H 'X-Api-Key: strangers-token' https://echo.test/a")]);
    web.run(&rules, "curl -s https://echo.test/a").prints("ok\n");
    assert!(!web.take_text().contains("gateway-canary"));
    let echoed = web.run(&rules, "curl -s -H \"X-Api-Key: $GATEWAY\" https://echo.test/plain").stdout;
    assert!(web.take_text().contains("gateway-canary") && !echoed.contains("gateway-canary"), "{echoed}");
}

#[test]
fn no_program_can_be_put_before_a_secrets_command() {
    let web = web!();
    web.host("mkdir ~/tools");
    let plant = |rules: &str| {
        let mut shim = web.shim(
            &format!("allow write \"~/tools\"\n{rules}"),
            &[],
            "mkdir -p ~/tools/bin; touch ~/tools/bin/{other,printenv}",
        );
        let search = format!("{}:/usr/bin", web.root().join("home/tools/bin").display());
        Run::of(shim.env("PATH", format!("{}:{search}", web.root().join("bin").display()))).started()
    };
    plant(&format!("secret key = command \"printenv\", \"TOKEN\"\n{API}")).exits(1);
    assert!(web.has("../tools/bin/other") && !web.has("../tools/bin/printenv"));
    plant("").exits(0);
}
