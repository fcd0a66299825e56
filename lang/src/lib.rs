//! The aee language: turns policy text into a checked [`Policy`] and diagnostics.
//!
//! `lexer` splits a file into statements, `parser` reads each loosely, and `check` gives it meaning.
//! `modules` then expands every `use`, and `cross_checks` compares the statements with each other. The
//! [`Evaluator`] defines what the result means.
//!
//! Nothing here touches the disk. Files arrive through [`Files`], and the paths that `.` and `~` stand for
//! arrive as [`Places`].

mod ast;
mod check;
mod command;
mod comparison;
mod cross_checks;
mod diagnostic;
mod endpoint;
mod eval;
mod example;
mod format;
mod index;
mod labels;
mod lexer;
mod modules;
mod parser;
mod path;
mod places;
mod policy;
mod rules_on_url;
mod secret;
mod signing;
mod std_modules;
pub mod syscalls;
mod targets;
mod text;
mod url;
mod web;

lalrpop_util::lalrpop_mod!(
    #[allow(clippy::all, clippy::restriction)]
    grammar
);

pub use aee_vocabulary::{
    AWS_DIRECTORY, AWS_VARIABLES, METHODS, MODEL_API_VERSIONS, ModelEndpoint, NameFolding, RegistryKind,
    spell_labels,
};
pub use check::{is_server_name, request, request_after};
pub use command::{CommandLine, CommandPattern};
pub use comparison::Comparison;
pub use cross_checks::unknown_label;
pub use diagnostic::{Code, Diagnostic, Source, Span, nearest};
pub use endpoint::{Endpoint, Host, Ports};
pub use eval::{Decision, Evaluator};
pub use format::format;
pub use labels::{Gain, LabelEvaluator, Step};
pub use lexer::is_hidden;
pub use modules::{Checked, File, Files, MAX_FILE_BYTES, load, load_text};
pub use path::{Anchor, PathPattern, Segment};
pub use places::{Places, ProgramFinder};
pub use policy::*;
pub use secret::*;
pub use signing::{AGENT_VARIABLE, SigningKey};
pub use std_modules::STD;
pub use targets::Targets;
pub use text::Glob;
pub use url::Url;
pub use web::*;
