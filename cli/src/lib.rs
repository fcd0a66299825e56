//! What the command lines of `aeepc`, `aee-shim` and `aee-bench` share.
//!
//! clap prints the doc comments of these types as `--help`, so notes for programmers use `//`.

mod manual;

use clap::ValueEnum;
pub use manual::Manual;

// The value of `--format`.
#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Human,
    Json,
}
