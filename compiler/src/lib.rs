//! `aeepc`, and what `aee-shim` shares with it: loading policies and plans, holding them to a ceiling, and drafting them.

mod annotations;
mod arguments;
mod breadth;
mod ceiling;
mod channels;
mod cli;
mod compile;
mod difference;
mod disk;
mod draft;
mod explain;
mod export;
mod exposure;
mod history;
mod import;
mod init;
mod launch;
mod losses;
mod manual;
mod output;
mod programs;
mod render;
pub mod secrets;

pub use arguments::Format;
pub use ceiling::{Host, hold_within};
pub use channels::channels;
pub use cli::main;
pub use compile::{Compiled, compile, compile_text};
pub use difference::beyond;
pub use draft::Draft;
pub use explain::places;
pub use history::History;
pub use import::{Tool, convert};
pub use launch::{Launch, LoadError, load_for_launch, load_with};
pub use manual::Manual;
pub use render::{human, safe};
