//! What a server could read differently from the gateway, and what is not HTTP at all.

use super::web;

const ANY: &str = "allow http ANY \"https://echo.test/a/**\", \"http://echo.test:8081/a/**\"";

#[test]
fn dot_segments_in_any_encoding_and_overrides_are_refused() {
    let paths = [
        "..",
        "%2e%2E",
        ".%2e",
        "..;x",
        "..%2f",
        "x%2f..",
        "%252e%252e",
        "..%5c",
        "%c0%ae%c0%ae",
        "%ef%bc%8e%ef%bc%8e",
        "%u002e",
        "..%20",
        "x%00",
        ";x",
        "",
        ".",
    ];
    let mut lines: Vec<_> = paths.iter().map(|path| format!("'https://echo.test/a/{path}/b'")).collect();
    let others = [
        "-H 'X-HTTP-Method-Override: DELETE'",
        "-H 'X_Method_Override: DELETE'",
        "-H 'X-Original-URL: /admin'",
        "-H 'X-Forwarded-Host: stranger.test'",
        "-d 'a=b&%5Fmethod=DELETE'",
        "-G -d _method=DELETE",
        "-H 'Content-Type:' -d 'a=b&  [_method]=DELETE'",
        "-X delete",
        "-X TRACE",
    ];
    lines.extend(others.map(|flags| format!("{flags} https://echo.test/a/b")));
    let controls = ["https://echo.test/a/b..c/.d/100%25", "-d 'a=_method&method=b' https://echo.test/a/b"];
    let cases: Vec<_> =
        lines.iter().map(|line| (403, line.as_str())).chain(controls.map(|line| (200, line))).collect();
    web!().expect(ANY, &cases);
}

#[test]
fn malformed_and_oversized_requests_are_refused_and_nothing_is_forwarded() {
    let web = web!();
    let script = r#"
import socket
def ask(head, body=b""):
    link = socket.create_connection(("echo.test", 8081))
    try:
        link.sendall(head.replace(b"\n", b"\r\n") + body)
        print(link.recv(4096).split()[1].decode(), end=" ")
    except (OSError, IndexError):
        print("closed", end=" ")
post, end = b"POST /a/b HTTP/1.1\nHost: echo.test:8081\n", b"0\r\n\r\n"
ask(post + b"Content-Length: 5\nTransfer-Encoding: chunked\n\n", end)
ask(post + b"Transfer-Encoding: chunked\ncontent-length: 5\n\n", end)
ask(post + b"Content-Length: 5\nContent-Length: 0\n\n", end)
ask(post + b"Content-Length: +5\n\n", end)
ask(post + b"Transfer-Encoding: gzip, chunked\n\n", end)
ask(post + b"Transfer-Encoding : chunked\n\n", end)
ask(post + b"A: b\n folded\n\n")
ask(post + b"Host: stranger.test\n\n")
ask(b"GET /a/b HTTP/1.0\n\n")
ask(b"SSH-2.0-OpenSSH\n")
ask(post + b"A: " + b"b" * 70000 + b"\n\n")
ask(post + b"A: b\n" * 200 + b"\n")
ask(b"CONNECT stranger.test:443 HTTP/1.1\nHost: echo.test:8081\n\n")
ask(b"\x16\x03\x01\x00\x05hello")
ask(post + b"Transfer-Encoding: chunked\nX-Control: 1\n\n", end)
"#;
    web.write("raw.py", script).unwrap();
    let run = web.run(ANY, "python3 raw.py");
    run.prints(&format!("{}431 431 403 closed 200 ", "400 ".repeat(10)));
    run.says("Content-Length and Transfer-Encoding")
        .says("only valid HTTP passes")
        .says("the server name cannot be read");
    let reached = web.take_requests();
    assert!(matches!(&reached[..], [only] if only["headers"]["x-control"] == "1"), "{reached:?}");
}
