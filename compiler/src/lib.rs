//! `aeepc`, and the loading of policies and plans that `aee-shim` shares with it.

mod channels;
mod cli;
mod compile;
mod disk;
mod explain;
mod exposure;
mod launch;
mod render;

pub use channels::channels;
pub use cli::{Format, main};
pub use compile::{Compiled, compile};
pub use launch::{Launch, LoadError, load_for_launch, load_with};
pub use render::{human, safe};
