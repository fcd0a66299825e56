//! Defines what a launch's record says about the sandbox, which a reader needs to make sense of later records.

use std::borrow::Cow;

use serde::Serialize;

/// These are fields of `unmapped.aee`. Paths are those that the sandbox sees.
#[derive(Default, Serialize)]
pub struct LaunchDetails<'a> {
    /// The run is under `--trace`, so it also records the files that no rule grants.
    pub traced: bool,
    /// The directories whose changes go to a copy-on-write layer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub copy_on_write: Vec<Cow<'a, str>>,
    pub directories: Directories<'a>,
}

/// Says whose files the sandbox writes. The innermost entry above a path decides, and with none they are the host's.
#[derive(Default, Serialize)]
pub struct Directories<'a> {
    /// These vanish with the sandbox.
    pub private: Vec<Cow<'a, str>>,
    /// These are kept for the workspace's next run.
    pub cache: Vec<Cow<'a, str>>,
    /// The host's files and directories that show through beneath the others.
    pub host: Vec<Cow<'a, str>>,
}
