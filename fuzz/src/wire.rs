//! Fuzzes the parsers of what the gateway reads from the sandbox and from servers.

use std::sync::LazyLock;

use aee_gateway::fuzzing::{self, Hello, Masking};
use hickory_proto::op::Message;
use hickory_proto::rr::RData;

use crate::rig::{HOST, RIG, SECRET, post, send};
use crate::{contains_text, split_label};

/// A DNS message starts with an ID of this length.
const DNS_ID_BYTES: usize = 2;
/// A pkt-line starts with its length in this many hexadecimal digits, which count toward it.
const PKT_LENGTH_BYTES: usize = 4;
/// A smaller length marks a flush, another special packet or an empty line.
const MIN_DATA_PKT_BYTES: usize = PKT_LENGTH_BYTES + 1;

/// Splits the input in two, at the offset that its last byte gives.
fn split_in_two(input: &[u8]) -> (&[u8], &[u8]) {
    input.split_at(input.last().map_or(0, |at| usize::from(*at) % input.len()))
}

/// Checks that a reply has the query's ID, and only loopback addresses or those that the gateway hands out.
pub fn dns(query: &[u8]) {
    let Some(reply) = RIG.with(|rig| rig.look_up(query)) else { return };
    assert_eq!(reply[..DNS_ID_BYTES], query[..DNS_ID_BYTES]);
    for record in Message::from_vec(&reply).unwrap().answers {
        match record.data {
            RData::A(address) => assert!(
                address.is_loopback() || address.octets()[..2] == aee_plan::NAME_BLOCKS.0.octets()[..2]
            ),
            RData::AAAA(address) => assert!(
                address.is_loopback() || address.octets()[..8] == aee_plan::NAME_BLOCKS.1.octets()[..8]
            ),
            other => panic!("{other:?}"),
        }
    }
}

/// Checks that a TLS ClientHello reads the same whether it arrives whole or in two pieces.
pub fn server_name(input: &[u8]) {
    let [whole, cut] = [(input, &[][..]), split_in_two(input)].map(|pieces| {
        let (hello, read) = RIG.with(|rig| rig.hello(pieces)).unwrap();
        assert!(input.starts_with(&read));
        hello
    });
    // What follows a whole hello may or may not have been read with it.
    let is_refused = |one: &Hello, other: &Hello| *one == Hello::Unreadable && *other != Hello::NotTls;
    assert!(
        whole == cut || is_refused(&whole, &cut) || is_refused(&cut, &whole),
        "{whole:?}, but {cut:?} in two pieces"
    );
}

/// Checks that the path which is sent on is canonical, and that an allowed one stays inside its grant.
pub fn url(input: &[u8]) {
    let Some((raw, (names, sent))) =
        str::from_utf8(input).ok().and_then(|raw| Some((raw, fuzzing::path(raw)?)))
    else {
        return;
    };
    assert_eq!(fuzzing::path(&sent), Some((names, sent.clone())));
    let browser = |path: &str| url::Url::parse(&format!("https://{HOST}{path}")).unwrap();
    assert_eq!(browser(&sent).path(), sent);
    if !raw.contains(['\r', '\n', ' '])
        && send(format!("GET /open{raw} HTTP/1.1\r\nHost: {HOST}\r\n\r\n").as_bytes())
    {
        let reached = browser(&format!("/open{raw}")).path().to_lowercase();
        assert!(reached.starts_with("/open/") && !reached.starts_with("/open/shut/"), "{reached}");
    }
}

/// Sends a body to an inspected path, or else the whole input as raw HTTP.
pub fn http(input: &[u8]) {
    match split_label(input) {
        // The request's head is built here, since a mutated body would seldom agree with its length.
        Some((
            path @ ("/form" | "/graphql" | "/v1/messages" | "/v1/responses" | "/v1/chat/completions"),
            body,
        )) => post(path, "application/json", body),
        Some(("/acme/app.git/info/lfs/objects/batch", body)) => {
            post("/acme/app.git/info/lfs/objects/batch", "application/vnd.git-lfs+json", body)
        }
        Some((media_type, body)) if media_type.starts_with(['a', 'm']) && !media_type.contains('\r') => {
            post("/form", media_type, body)
        }
        _ => send(input),
    };
}

/// Checks that a pack which is cut short before its checksum is never taken for a whole one with other IDs.
pub fn packs(pack: &[u8]) {
    let whole = fuzzing::ids_in_pack(pack);
    let half = fuzzing::ids_in_pack(&pack[..pack.len() / 2]);
    assert!(half.is_none() || half == whole);
}

/// Checks that a rebuilt fetch has only plain characters, and that an allowed push moves only granted refs.
pub fn pkt_lines(body: &[u8]) {
    if let Some(rebuilt) = fuzzing::rebuilt_fetch(body) {
        assert!(rebuilt.iter().all(|byte| byte.is_ascii_alphanumeric() || b" \n-_=:/+".contains(byte)));
        assert!(rebuilt.is_empty() || fuzzing::rebuilt_fetch(&rebuilt).is_some_and(|again| again == rebuilt));
    }
    if post("/acme/app.git/git-receive-pack", "application/x-git-receive-pack-request", body) {
        // The commands are read as git reads them, up to the first flush packet.
        let mut rest = body;
        while let Some(length @ MIN_DATA_PKT_BYTES..) = rest
            .get(..PKT_LENGTH_BYTES)
            .and_then(|digits| usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok())
        {
            let line = String::from_utf8_lossy(&rest[PKT_LENGTH_BYTES..length]);
            let words: Vec<_> = line.split(['\0', '\n']).next().unwrap().split(' ').collect();
            if let ([old, _, name], false) = (&words[..], contains_text(body, "push-cert")) {
                assert!(name.starts_with("refs/heads/agent"), "{old} {name}");
            }
            rest = &rest[length..];
        }
    }
}

/// Checks that masking hides the secret and keeps the length, that event streams come out canonical, that a
/// client's frames read the same however they are cut, and that no registry's page causes a panic.
pub fn reply(input: &[u8]) {
    static MASKING: LazyLock<Masking> = LazyLock::new(|| Masking::new(SECRET).unwrap());
    let (first, second) = split_in_two(input);
    let masked = MASKING.body(&[first, second]);
    assert!(masked.len() == input.len() && !contains_text(&masked, SECRET));
    if let Ok(frames) = MASKING.frames(&[input, b""]) {
        assert!(frames.len() <= input.len());
    }
    assert_eq!(fuzzing::holds_placeholder("a", &[input]), fuzzing::holds_placeholder("a", &[first, second]));
    let events = |stream: &[u8]| RIG.with(|rig| rig.events(stream)).unwrap();
    let passed = events(input);
    assert!(!passed.contains(&b'\r') && events(&passed) == passed);
    let settings = &serde_json::json!({ "dl": "https://files.example/{crate}/{version}" });
    for (_, registry) in aee_registries::all() {
        for is_json in [false, true] {
            registry.links(
                &aee_registries::FetchedPage { path: &[], package: "a", is_json, settings },
                &mut &*input,
            );
        }
    }
}
