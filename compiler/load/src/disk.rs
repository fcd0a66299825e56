//! Reads policy files from the disk, recording each path, and replaces files atomically.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use aee_lang::{File, Files, MAX_FILE_BYTES};

/// Reads policies and the modules that they use.
#[derive(Default)]
pub struct Disk {
    /// Every path that was read, with its links unresolved. The sandbox must change neither these files nor
    /// the links on the way to them.
    pub paths_read: Vec<PathBuf>,
}

impl Disk {
    /// Reads a file named on the command line, or a built-in module.
    pub fn root(&mut self, path: &Path, name: String) -> io::Result<File> {
        match path.to_str().and_then(File::built_in) {
            // A file that happens to have a module's name is reached as ./std.NAME.
            Some(module) => Ok(module),
            None => self.file(path, name),
        }
    }

    fn file(&mut self, path: &Path, name: String) -> io::Result<File> {
        let bytes = read_at_most(path, MAX_FILE_BYTES)?;
        // A pipe has no real path.
        let real = fs::canonicalize(path);
        if real.is_ok() {
            self.paths_read.push(std::path::absolute(path)?);
        }
        Ok(File { id: real.as_deref().unwrap_or(path).to_string_lossy().into_owned(), name, bytes })
    }
}

impl Files for Disk {
    fn read(&mut self, from_id: &str, from_name: &str, path: &str) -> io::Result<File> {
        let beside = |file: &str| Path::new(file).parent().unwrap_or(Path::new("")).join(path);
        let name: PathBuf =
            beside(from_name).components().filter(|part| *part != Component::CurDir).collect();
        let path = beside(from_id);
        if fs::metadata(&path).is_ok_and(|found| !found.is_file()) {
            return Err(io::Error::other("it is not a regular file"));
        }
        self.file(&path, name.to_string_lossy().into_owned())
    }
}

/// Reads a file, but at most one byte past `limit`, so that the caller can tell that it is too large.
pub fn read_at_most(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Returns the name that a plan gives its root file. The directory is left out, so that a build does not
/// depend on it.
pub fn base_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

/// Replaces a file by renaming a new one over it, so that nobody reads half of it, and a link at `path` is
/// not written through.
pub fn replace_file(path: &Path, bytes: &[u8], permissions: Option<fs::Permissions>) -> io::Result<()> {
    let temporary = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let mut file = fs::File::create_new(&temporary)?;
    let written =
        permissions.map_or(Ok(()), |kept| file.set_permissions(kept)).and_then(|()| file.write_all(bytes));
    written.and_then(|()| fs::rename(&temporary, path)).inspect_err(|_| drop(fs::remove_file(&temporary)))
}
