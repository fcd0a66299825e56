//! Defines the errors of making a report.

use std::io;
use std::path::PathBuf;

/// Why there is no report, or no page.
#[derive(Debug, thiserror::Error)]
pub enum ReportError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Verify(#[from] aee_audit::ReadError),
    #[error("{log} is empty")]
    Empty { log: String },
    #[error(
        "no line of {log} is a record; an audit log has one JSON object a line, in UTF-8, and a name that ends in .gz if it is compressed"
    )]
    NoRecords { log: String },
    #[error("{log} has no such run; its latest are {ids}")]
    NoSuchRun { log: String, ids: String },
    #[error("the IDs of several runs start so, such as {ids}")]
    AmbiguousRun { ids: String },
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("{} is the log itself; give --html another name", .0.display())]
    PageIsLog(PathBuf),
    #[error("{} is a link, which a sandbox could have planted; name the real file, or `-` for standard output", .0.display())]
    PageIsLink(PathBuf),
}
