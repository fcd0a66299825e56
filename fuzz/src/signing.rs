//! Fuzzes the parsers of the agent protocol and of SSH keys.

use aee_signing::{KeyFile, PublicKey, Purpose, Request};

/// The bytes before the digest, in the only data that may be signed. Each goes with its digest's length.
const SIGNED_STARTS: [(&[u8], usize); 2] = [
    (b"SSHSIG\0\0\0\x03git\0\0\0\0\0\0\0\x06sha256\0\0\0\x20", 32),
    (b"SSHSIG\0\0\0\x03git\0\0\0\0\0\0\0\x06sha512\0\0\0\x40", 64),
];

/// Checks that whatever would be signed is git's, and is exactly what the client sent. A public key must also
/// read back from its own text.
pub fn agent(input: &[u8]) {
    if let Some(Request::Sign { key, purpose: Purpose::Git(digest), flags }) = Request::parse(input) {
        let data = digest.signed_data();
        let is_gits = |(start, length): &(&[u8], usize)| {
            data.strip_prefix(*start).is_some_and(|rest| rest.len() == *length)
        };
        assert!(SIGNED_STARTS.iter().any(is_gits));
        let length = |bytes: &[u8]| (bytes.len() as u32).to_be_bytes();
        assert_eq!(
            [&input[..1], &length(key), key, &length(&data), &data, &flags.to_be_bytes()].concat(),
            input
        );
    }
    if let Ok(KeyFile::Public(key) | KeyFile::Private { public: Some(key), .. }) = KeyFile::parse(input) {
        assert_eq!(PublicKey::parse(&key.to_string()).unwrap(), key);
    }
}
