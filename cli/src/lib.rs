//! What the command lines of `aeepc`, `aee-shim` and `aee-bench` share.

mod manual;

use clap::ValueEnum;
pub use manual::Manual;

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Human,
    Json,
}
