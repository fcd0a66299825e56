//! Writes a trust store in the JKS format, which every version of Java reads.

use sha1::{Digest, Sha1};

const MAGIC: u32 = 0xfeed_feed;
const VERSION: u32 = 2;
/// The number of entries stands here in the header.
const COUNT: std::ops::Range<usize> = 8..12;
const TRUSTED_CERTIFICATE: u32 = 2;
const PASSWORD: &str = "changeit";

pub struct JavaStore {
    bytes: Vec<u8>,
    count: u32,
}

impl JavaStore {
    pub fn with_capacity(capacity: usize) -> Self {
        let mut bytes = Vec::with_capacity(capacity);
        bytes.extend([MAGIC, VERSION, 0].map(u32::to_be_bytes).as_flattened());
        Self { bytes, count: 0 }
    }

    pub fn add(&mut self, certificate: &[u8]) {
        let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
        let alias = text(&format!("aee-{}", self.count));
        let date = 0u64.to_be_bytes();
        let length = (certificate.len() as u32).to_be_bytes();
        for part in
            [&TRUSTED_CERTIFICATE.to_be_bytes()[..], &alias, &date, &text("X.509"), &length, certificate]
        {
            self.bytes.extend_from_slice(part);
        }
        self.count += 1;
    }

    pub fn finish(self) -> Vec<u8> {
        let Self { mut bytes, count } = self;
        bytes.splice(COUNT, count.to_be_bytes());
        // The format's checksum covers the password in UTF-16, a fixed phrase, and the entries.
        let password: Vec<_> = PASSWORD.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let checksum =
            Sha1::new().chain_update(password).chain_update("Mighty Aphrodite").chain_update(&bytes);
        bytes.extend(checksum.finalize());
        bytes
    }
}
