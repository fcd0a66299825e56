//! Makes a rule that a program adds to its own Landlock ruleset cover all that the sandbox sees under that
//! directory.

use std::os::fd::AsFd;

use aee_files::facts;

use crate::caller::O_PATH_FLAGS;
use crate::files::{CONTINUE_CALL, Outcome, Request};

const LANDLOCK_RULE_PATH_BENEATH: i32 = 1;
/// The size of a `landlock_path_beneath_attr`.
const RULE_BYTES: usize = 12;

const LANDLOCK_ACCESS_FS_EXECUTE: u64 = 1 << 0;
const LANDLOCK_ACCESS_FS_WRITE_FILE: u64 = 1 << 1;
const LANDLOCK_ACCESS_FS_READ_FILE: u64 = 1 << 2;
const LANDLOCK_ACCESS_FS_TRUNCATE: u64 = 1 << 14;
const LANDLOCK_ACCESS_FS_IOCTL_DEV: u64 = 1 << 15;
const LANDLOCK_ACCESS_FS_RESOLVE_UNIX: u64 = 1 << 16;
/// The rights that a rule can have on a file that is not a directory.
const FILE_RIGHTS: u64 = LANDLOCK_ACCESS_FS_EXECUTE
    | LANDLOCK_ACCESS_FS_WRITE_FILE
    | LANDLOCK_ACCESS_FS_READ_FILE
    | LANDLOCK_ACCESS_FS_TRUNCATE
    | LANDLOCK_ACCESS_FS_IOCTL_DEV
    | LANDLOCK_ACCESS_FS_RESOLVE_UNIX;

/// Serves `landlock_add_rule`. What the table mounts under the directory is really somewhere else, so each
/// mount gets a rule of its own.
pub fn extend_landlock_rule(request: &Request<'_>) -> Outcome {
    let files = request.files();
    let caller = request.caller;
    let root = request.root()?;
    let named = || {
        // The rule is packed: its rights, and then a descriptor.
        let bytes = caller
            .read(caller.arg(2), RULE_BYTES)
            .ok()
            .filter(|_| caller.int_arg(1) == LANDLOCK_RULE_PATH_BENEATH)?;
        let rights = u64::from_ne_bytes(*bytes.first_chunk()?);
        let fd = i32::from_ne_bytes(*bytes.last_chunk()?);
        Some((files.domains.ruleset_of(caller).ok()?, rights, files.find_descriptor(caller, fd).ok()?.path))
    };
    let Some((ruleset, rights, top)) = named() else { return CONTINUE_CALL };
    for mount in root.table.all().filter(|mount| mount.path.starts_with(&top)) {
        let Ok(file) = files.open_path(&mount.path, O_PATH_FLAGS) else { continue };
        let rights = if facts(&file, "")?.kind.is_dir() { rights } else { rights & FILE_RIGHTS };
        // Whatever is wrong with the rule, the caller's own call reports it.
        let _ = aee_sys::add_landlock_rule(ruleset.as_fd(), file.as_fd(), rights);
    }
    CONTINUE_CALL
}
