//! Implements `--pin`, which saves the definitions that a run was shown.

use std::io;
use std::path::Path;
use std::sync::Arc;

use aee_output::say_and_wait;
use aee_supervisor::{Options, Pinning, SETUP_FAILED};

/// Returns the command's exit status, or `SETUP_FAILED` if nothing could be pinned. The status of an MCP server
/// does not count, since it is only asked for its lists.
pub fn run_and_pin(options: Options, file: &Path) -> u8 {
    let is_server = options.server.is_some();
    let pinned = Pinning::new(file).map(Arc::new).and_then(|pinning| {
        let status = aee_supervisor::run(&Options { pinning: Some(Arc::clone(&pinning)), ..options });
        io::Result::Ok((pinning.save()?, if is_server { 0 } else { status }))
    });
    let file = file.display();
    match pinned {
        Ok((count, status)) => {
            say_and_wait(format!("definitions pinned in {file}: {count}; read them before you rely on them"));
            status
        }
        Err(error) => {
            say_and_wait(format!("nothing was pinned in {file}: {error}"));
            SETUP_FAILED
        }
    }
}
