//! Loads policies and built plans from the disk, and holds one to a ceiling.
//!
//! This is all of the compiler that a launch needs. It has no importer, exporter or `init`.

mod ceiling;
mod compile;
mod difference;
mod disk;
mod launch;
mod places;
pub mod render;
mod rules;

pub use ceiling::{HostFilesystem, UnresolvedLinks, hold_within};
pub use compile::{Compiled, compile, compile_text};
pub use difference::{Difference, NamedPolicy, widening_diagnostics};
pub use disk::{Disk, base_name, read_at_most, replace_file};
pub use launch::{Launch, LoadError, load_for_launch, load_with};
pub use places::{places, program_finder};
pub use rules::{absolute_pattern, as_file_deny, file_deny, first_line};
