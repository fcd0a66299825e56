//! The aee language: text in, a checked [`Policy`] and diagnostics out.
//!
//! Nothing here touches the disk. Files arrive through [`Files`], and the
//! places that `.` and `~` stand for arrive as [`Places`].

mod ast;
mod check;
mod cross_checks;
mod diagnostic;
mod endpoint;
mod eval;
mod example;
mod format;
mod index;
mod lexer;
mod modules;
mod path;
mod policy;
pub mod syscalls;
mod text;
mod url;
mod web;

lalrpop_util::lalrpop_mod!(
    #[allow(clippy::all, clippy::restriction)]
    grammar
);

pub use aee_vocabulary::{METHODS, ModelEndpoint, NameFolding, RegistryKind};
pub use check::{is_server_name, request};
pub use diagnostic::{Code, Diagnostic, Source, Span, nearest};
pub use endpoint::{Endpoint, Host, Ports};
pub use eval::{Decision, Evaluator, Places};
pub use format::format;
pub use lexer::is_hidden;
pub use modules::{Checked, File, Files, MAX_FILE_BYTES, STD, load, load_text};
pub use path::{Anchor, PathPattern, Segment};
pub use policy::*;
pub use text::Glob;
pub use url::Url;
pub use web::*;
