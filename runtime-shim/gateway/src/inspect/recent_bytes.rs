//! Keeps the last bytes that the sandbox sent on a connection, to find what hyper's parser hides.

use std::sync::{Arc, Mutex};

use super::head::{MAX_HEAD_BYTES, MAX_HEADERS};
use crate::lock;

/// The last bytes that the sandbox sent. hyper silently drops a `Content-Length` that stands beside
/// `Transfer-Encoding`, so only these bytes show that there was one.
#[derive(Clone, Default)]
pub struct RecentBytes(Arc<Mutex<Vec<u8>>>);

impl RecentBytes {
    /// Whether a recent request with this request line has both of those headers.
    pub fn has_two_lengths(&self, method: &http::Method, target: &http::Uri) -> bool {
        const MAX_CANDIDATES: usize = 8;
        let bytes = lock(&self.0);
        let line = format!("{method} {target} HTTP/1.1");
        memchr::memmem::rfind_iter(&bytes, &line).take(MAX_CANDIDATES).any(|start| {
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let _ = httparse::Request::new(&mut headers).parse(bytes.get(start..).unwrap_or_default());
            ["content-length", "transfer-encoding"]
                .iter()
                .all(|name| headers.iter().any(|header| header.name.eq_ignore_ascii_case(name)))
        })
    }

    pub fn add(&self, read: &[u8]) {
        let mut bytes = lock(&self.0);
        if bytes.len() > 2 * MAX_HEAD_BYTES {
            let old = bytes.len() - MAX_HEAD_BYTES;
            bytes.drain(..old);
        }
        bytes.extend_from_slice(read);
    }
}
