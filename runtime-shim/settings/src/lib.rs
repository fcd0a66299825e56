//! Reads, redacts and rewrites the files in which other programs keep their settings and logins.
//!
//! Everything here works on bytes. No error quotes a file, since any line of one may hold a secret.

mod aws;
mod document;
mod names;
mod redaction;

pub use aws::{AwsSection, BadAwsLine, aws_sections};
pub use document::{Document, DocumentError, MAX_DOCUMENT_BYTES};
pub use names::names_credential;
pub use redaction::{TOKEN_PREFIXES, WITHHELD, is_credential, redact};
