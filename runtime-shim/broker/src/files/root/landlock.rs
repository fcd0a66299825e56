//! Makes a rule that a program adds to its own Landlock ruleset cover all that the sandbox sees under that
//! directory.

use std::os::fd::AsFd;

use aee_files::facts;

use crate::caller::O_PATH_FLAGS;
use crate::files::{CONTINUE_CALL, Outcome, Request};

/// `LANDLOCK_RULE_PATH_BENEATH`.
const LANDLOCK_RULE_PATH_BENEATH: i32 = 1;
/// The rights that a rule on a file can have: to run, write, read and truncate it, its ioctls, and to connect
/// to it.
const FILE_RIGHTS: u64 = 0b111 | 0b111 << 14;

/// Serves `landlock_add_rule`. What the table mounts under the directory is really somewhere else, so each
/// mount gets a rule of its own.
pub fn extend_landlock_rule(request: &Request<'_>) -> Outcome {
    let (files, caller, root) = (request.files(), request.caller, request.root()?);
    let named = || {
        // The rule is packed: its rights, and then a descriptor.
        let bytes = caller
            .read(caller.arg(2), 12)
            .ok()
            .filter(|_| caller.int_arg(1) == LANDLOCK_RULE_PATH_BENEATH)?;
        let (rights, fd) =
            (u64::from_ne_bytes(*bytes.first_chunk()?), i32::from_ne_bytes(*bytes.last_chunk()?));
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
