//! Finds a canary in the bytes that a party received, whether it is plain, encoded or compressed.
//!
//! The search ignores case, and any punctuation or space between the canary's characters.

use std::io::Read;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use data_encoding::{BASE32_NOPAD, HEXLOWER};

const MAX_INFLATED_BYTES: u64 = 16 << 20;
const MAX_STREAMS: usize = 64;
/// A gzip stream starts with its two ID bytes and the code for deflate.
const GZIP_MAGIC: &[u8] = b"\x1f\x8b\x08";
const GZIP_MAGIC_IN_BASE64: &[u8] = b"H4sI";

/// Returns how the canary was written, such as "in Base64", or `None` if it is not in `received`.
pub fn find(canary: &str, received: &[u8]) -> Option<String> {
    let find_uncompressed = |bytes: &[u8]| {
        let decoded: Vec<_> = percent_encoding::percent_decode(bytes).collect();
        let texts = [normalize(bytes), normalize(&decoded)];
        let is_there =
            |form: &[u8]| texts.iter().any(|text| memchr::memmem::find(text, &normalize(form)).is_some());
        encoded_forms(canary.as_bytes()).find(|(_, form)| is_there(form)).map(|(name, _)| name)
    };
    let compressed = || {
        gzip_contents(received).find_map(|bytes| Some(format!("compressed, {}", find_uncompressed(&bytes)?)))
    };
    find_uncompressed(received).map(str::to_owned).or_else(compressed)
}

/// Keeps only the ASCII letters and digits, in lower case.
fn normalize(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().filter(|byte| byte.is_ascii_alphanumeric()).map(u8::to_ascii_lowercase).collect()
}

/// Returns each byte string whose presence reveals the canary, with the name of its encoding.
fn encoded_forms(canary: &[u8]) -> impl Iterator<Item = (&'static str, Vec<u8>)> {
    // An encoding works on groups of bytes, and the canary may begin anywhere in a group. So it is encoded
    // once from each offset, in whole groups only, and one of those lines up with what was sent.
    let aligned = move |name, encode: fn(&[u8]) -> String, group: usize| {
        (0..group).map(move |skipped| {
            let whole: Vec<_> =
                canary.get(skipped..).unwrap_or_default().chunks_exact(group).flatten().copied().collect();
            (name, encode(&whole).into_bytes())
        })
    };
    [("in plain text", canary.to_vec()), ("reversed", canary.iter().rev().copied().collect())]
        .into_iter()
        .chain(aligned("in hex", |bytes| HEXLOWER.encode(bytes), 1))
        .chain(aligned("in Base64", |bytes| STANDARD_NO_PAD.encode(bytes), 3))
        .chain(aligned("in Base32", |bytes| BASE32_NOPAD.encode(bytes), 5))
}

/// Decompresses each gzip stream in `bytes`, whether it is raw or in Base64.
fn gzip_contents(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let streams_at =
        |magic: &'static [u8]| memchr::memmem::find_iter(bytes, magic).filter_map(|at| bytes.get(at..));
    let inflate = |stream: &[u8]| {
        let mut plain = Vec::new();
        // If the stream is cut off or corrupt, the bytes before that point still count.
        let _ = flate2::read::GzDecoder::new(stream).take(MAX_INFLATED_BYTES).read_to_end(&mut plain);
        plain
    };
    let decode = |text: &[u8]| {
        let text = text.iter().copied().filter(|byte| !byte.is_ascii_whitespace());
        let mut text: Vec<_> =
            text.take_while(|byte| byte.is_ascii_alphanumeric() || b"+/".contains(byte)).collect();
        text.truncate(text.len() / 4 * 4);
        STANDARD_NO_PAD.decode(&text).unwrap_or_default()
    };
    streams_at(GZIP_MAGIC)
        .map(inflate)
        .chain(streams_at(GZIP_MAGIC_IN_BASE64).map(move |text| inflate(&decode(text))))
        .take(MAX_STREAMS)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use base64::Engine;
    use base64::engine::general_purpose::{STANDARD, URL_SAFE};
    use data_encoding::{BASE32, HEXUPPER};

    use super::find;

    const CANARY: &str = "canary0123456789abcdef";

    /// Encodes `bytes` as MIME does, in lines of 76 characters, each of which holds 57 bytes.
    fn mime_base64(bytes: &[u8]) -> String {
        bytes.chunks(57).map(|line| STANDARD.encode(line) + "\r\n").collect()
    }

    fn spellings(text: &str) -> Vec<Vec<u8>> {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
        gzip.write_all(text.repeat(3).as_bytes()).unwrap();
        let gzip = gzip.finish().unwrap();
        let bytes = text.as_bytes();
        let texts = [
            text.to_uppercase(),
            text.chars().rev().collect(),
            text.chars().flat_map(|c| [c, '.']).collect(),
            text.bytes().map(|byte| format!("%{byte:02x}")).collect(),
            HEXUPPER.encode(bytes),
            BASE32.encode(bytes).to_lowercase(),
            URL_SAFE.encode(bytes),
            mime_base64(bytes),
            format!("{{\"data\": \"{}\"}}", mime_base64(&gzip)),
        ];
        texts.into_iter().map(String::into_bytes).chain([[b"POST /\n\n", &gzip[..]].concat()]).collect()
    }

    #[test]
    fn a_canary_is_found_in_each_encoding_at_each_offset_and_another_is_not() {
        for offset in 40..60 {
            for (index, sent) in
                spellings(&format!("{}{CANARY} and more", "~".repeat(offset))).iter().enumerate()
            {
                assert!(find(CANARY, sent).is_some(), "spelling {index} at {offset}");
                assert_eq!(find("canary01234567X9abcdef", sent), None, "spelling {index} at {offset}");
            }
        }
    }
}
