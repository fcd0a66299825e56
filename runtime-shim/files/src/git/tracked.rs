//! Lists what a repository tracks, however large its index is.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Repository, index, open_regular};
use crate::io_faults::IoFault;

#[derive(Default)]
pub struct Tracked {
    pub files: Vec<PathBuf>,
    pub submodules: Vec<PathBuf>,
}

impl Repository {
    /// Returns the files of `checkout` that `is_wanted` picks, and all of its submodules.
    pub(crate) fn tracked(
        &self,
        checkout: &Path,
        is_wanted: impl Fn(&Path) -> bool,
    ) -> Result<Tracked, IoFault> {
        let mut tracked = Tracked::default();
        let Some(gitdir) = self.directories.first() else { return Ok(tracked) };
        // Under `core.splitIndex`, most entries are in a second file.
        let names = std::fs::read_dir(gitdir).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let shared = names.filter(|name| name.as_bytes().starts_with(b"sharedindex."));
        let path_of = |name: &[u8]| checkout.join(OsStr::from_bytes(name));
        for name in shared.chain(["index".into()]) {
            let Some(file) = open_regular(&gitdir.join(name))? else { continue };
            let mut bytes = Vec::new();
            let _ = file.take(index::MAX_BYTES as u64).read_to_end(&mut bytes);
            let hash_bytes = self.config.hash_bytes();
            index::files(&bytes, hash_bytes, |name| {
                tracked.files.extend(Some(path_of(name)).filter(|path| is_wanted(path)))
            });
            tracked
                .submodules
                .extend(index::submodules(&bytes, hash_bytes).iter().flatten().map(|name| path_of(name)));
        }
        Ok(tracked)
    }
}
