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

pub use ceiling::{Host, hold_within};
pub use compile::{Compiled, compile, compile_text};
pub use difference::{Difference, Named, beyond};
pub use disk::{Disk, base_name, read_at_most, replace};
pub use launch::{Launch, LoadError, load_for_launch, load_with};
pub use places::places;
pub use rules::{deny, first_line, hiding, rooted};
