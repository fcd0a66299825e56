//! Reads a log's files and writes the page. Nothing else in this crate touches the disk.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use aee_audit::{LineReader, Trust};
use tempfile::NamedTempFile;

use crate::error::ReportError;
use crate::report::Report;
use crate::runs::{RunSorter, Selection};

impl Report {
    /// Reads the files of one log, given oldest first. `-` is standard input.
    pub fn read(paths: &[PathBuf], selection: Selection<'_>, trust: &Trust) -> Result<Self, ReportError> {
        let mut sorter = RunSorter::new(selection);
        let (mut copies, mut readable) = (Vec::new(), Vec::new());
        for path in paths {
            let failed = |cause| ReportError::Read { path: path.clone(), cause };
            let copy = copy_if_stream(path).map_err(failed)?;
            let file = copy.as_ref().map_or(path.as_path(), NamedTempFile::path).to_owned();
            read_lines(&file, &mut sorter).map_err(failed)?;
            readable.push(file);
            copies.push(copy);
        }
        let mut verification = aee_audit::verify(&readable, trust)?;
        for problem in &mut verification.problems {
            let given = readable.iter().zip(paths).find(|(file, _)| file.to_string_lossy() == problem.file);
            problem.file = given.map(|(_, path)| name_of(path)).unwrap_or_default();
        }
        sorter.finish(Vec::from_iter(paths.iter().map(|path| name_of(path))).join(", "), &verification)
    }

    /// Writes the page to `path`, unless that is a link or one of `logs`. A new file is as private as a log.
    pub fn save_page(&self, path: &Path, logs: &[PathBuf]) -> Result<(), ReportError> {
        let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
        if identity(path).is_some_and(|page| logs.iter().any(|log| identity(log) == Some(page))) {
            return Err(ReportError::PageIsLog(path.to_owned()));
        }
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        options.open(path).and_then(|mut file| file.write_all(self.page().as_bytes())).map_err(|cause| {
            if path.is_symlink() {
                ReportError::PageIsLink(path.to_owned())
            } else {
                ReportError::Write { path: path.to_owned(), cause }
            }
        })
    }
}

fn name_of(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.to_string_lossy().into_owned() }
}

/// Copies what can be read only once, since checking the chain is a second pass.
fn copy_if_stream(path: &Path) -> io::Result<Option<NamedTempFile>> {
    let mut stream: Box<dyn io::Read> = match path {
        _ if path == Path::new("-") => Box::new(io::stdin()),
        _ if path.metadata()?.is_file() => return Ok(None),
        _ => Box::new(File::open(path)?),
    };
    let mut copy = NamedTempFile::new()?;
    io::copy(&mut stream, &mut copy)?;
    Ok(Some(copy))
}

fn read_lines(path: &Path, sorter: &mut RunSorter<'_>) -> io::Result<()> {
    let mut lines = LineReader::open(path)?;
    let mut number = 1;
    while let Some(line) = lines.read()? {
        sorter.add_line(&line, number, true);
        number += 1;
    }
    sorter.add_line(aee_audit::trim_line(&lines.partial_line), number, false);
    Ok(())
}
