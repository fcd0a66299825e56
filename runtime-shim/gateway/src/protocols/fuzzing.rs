//! The parts of the protocols that the fuzzers call directly.

use super::model::usage::Usage;
use super::{git, s3};
use crate::inspect::events;

/// Counts the tokens in a model's events, and passes each on.
#[derive(Default)]
pub struct UsageCounter(Usage);

impl events::EventFilter for UsageCounter {
    fn read(&mut self, data: Vec<u8>) -> Option<Vec<u8>> {
        self.0.read_event(&data);
        Some(data)
    }
}

/// Returns the body that is sent in place of a git fetch's own, or `None` if the fetch is refused.
pub fn rebuilt_fetch(body: &[u8]) -> Option<Vec<u8>> {
    git::fetch::rebuild(body).ok().map(|(rebuilt, _)| rebuilt)
}

/// Returns the object IDs in a git pack, or `None` if it is damaged.
pub fn ids_in_pack(pack: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut ids = Vec::new();
    let sha1 = &ring::digest::SHA1_FOR_LEGACY_USE_ONLY;
    git::pack::list_ids(std::io::Cursor::new(pack), sha1, |id| ids.push(id.to_vec())).ok().map(|()| ids)
}

/// Returns the objects that the body of a deletion in S3 names, or `None` if it is refused.
pub fn deleted_objects(body: &[u8]) -> Option<Vec<String>> {
    s3::request::deleted_names("bucket", body).ok()
}
