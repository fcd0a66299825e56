//! The `aeepc` command line, and the commands that only it has: `init`, `import`, `export` and `exposure`.

mod annotations;
mod arguments;
mod cli;
mod export;
mod exposure;
#[cfg(target_os = "linux")]
mod filter_check;
mod import;
mod init;
mod losses;
mod output;

pub use cli::main;
pub use import::{Tool, convert};
