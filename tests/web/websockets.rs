//! A placeholder in a WebSocket message, from a client that sends each character in a frame of its own.

use super::{KEY, web};
use crate::support::needs;

/// Takes the token in the handshake or in the first message. At /drop it hangs up on a wrong one.
const SERVER: &str = r#"
import asyncio, pathlib, ssl
from websockets.asyncio.server import serve
token = pathlib.Path("tokens").read_text().split()[0]
async def talk(link):
    first = await link.recv()
    with open("messages", "a") as log: print(first, file=log)
    if token in first + link.request.headers.get("Authorization", ""): await link.send("welcome"); await link.close(1000, "bye")
    elif link.request.path == "/drop": link.transport.get_extra_info("socket").shutdown(2)
    else: await link.close(4004, "bad token")
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("leaf.pem", "key.pem")
async def main(): await (await serve(talk, "0.0.0.0", 9443, ssl=tls)).serve_forever()
asyncio.run(main())
"#;

const CLIENT: &str = r#"
import asyncio, os, sys
from websockets import ConnectionClosed
from websockets.asyncio.client import connect
async def talk(path):
    async with connect(f"wss://echo.test:9443/{path}") as link:
        await link.send(list(sys.argv[1].replace("TOKEN", os.environ["TOKEN"])))
        try:
            while True: print(await link.recv())
        except ConnectionClosed as closed: print(closed.rcvd and f"{closed.rcvd.code} {closed.rcvd.reason}")
for path in "login", "drop": asyncio.run(asyncio.wait_for(talk(path), 30))
"#;

/// The frameworks bring the `websockets` package.
const FRAMEWORKS: &str = "/usr/local/lib/aee-sdks/frameworks";
const RULE: &str = "allow http WEBSOCKET \"https://echo.test:9443/*\" trusted";
const NOTICE: &str =
    "the placeholder of the secret `key` went unchanged in a WebSocket message to https://echo.test:9443";

#[test]
fn a_placeholder_in_a_message_passes_unchanged_and_both_sides_are_told() {
    needs!(FRAMEWORKS);
    let web = web!();
    let _server = web.sdk_server(FRAMEWORKS, SERVER);
    let elsewhere = format!("{KEY}{RULE}\nallow http GET \"https://chat.test/\" with key");
    let note = "aee: secret `key` stays a placeholder in messages; send it in a handshake header";
    let run = web.sdk_client(FRAMEWORKS, &elsewhere, CLIENT, "auth=TOKEN");
    run.prints(&format!("4004 {note}; bad token\n1008 {note}\n")).says("`with key`");
    assert_eq!(run.stderr.matches(NOTICE).count(), 1, "{run:#?}");
    assert_eq!(web.read("../../net/messages").matches("auth=aee_placeholder_").count(), 2);

    let control = web.sdk_client(FRAMEWORKS, &elsewhere, CLIENT, "auth=none");
    assert!(!control.prints("4004 bad token\nNone\n").stderr.contains("placeholder"), "{control:#?}");
    // Both ways out that the notice names work.
    for (rules, message) in
        [(format!("{KEY}{RULE} with key"), "hello"), (format!("{RULE}\nallow env \"TOKEN\""), "TOKEN")]
    {
        web.sdk_client(FRAMEWORKS, &rules, CLIENT, message).prints(&"welcome\n1000 bye\n".repeat(2));
    }
}
