//! Filters the files that would show the host's processes, terminals, sockets and IPC objects as well as the
//! sandbox's, in `landlock_only` mode.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::Terminals;
use crate::errno;
use crate::files::procfs::process_of;
use crate::files::{Outcome, Request};
use crate::host::network::inode_column;
use crate::questions::Forwarded;
use crate::service::Redirection;

impl Request<'_> {
    /// Answers an open of `path`. Where that is such a file, the caller gets only the sandbox's part of it.
    pub(in crate::files) fn give_sandbox_view(&self, opened: OwnedFd, path: &Path, flags: OFlags) -> Outcome {
        let root = self.root()?;
        let caller = self.caller;
        let directory = path.parent().unwrap_or(path);
        let name = path.file_name().unwrap_or_default();
        let close_on_exec = flags.contains(OFlags::CLOEXEC);
        root.terminals.note_opened(path, &opened);
        if Terminals::is_pseudoterminal(path)
            && !flags.contains(OFlags::NOCTTY)
            && self.takes_the_next_terminal()
        {
            return self.redirect(Redirection::TakeTerminal(caller.give(opened, None, close_on_exec)?));
        }
        if path == Path::new("/proc") || path == Path::new("/dev/pts") {
            return root.listings.give(caller, opened, path, close_on_exec);
        }
        if directory == Path::new("/proc/sysvipc") {
            let table = std::io::read_to_string(File::from(opened)).map_err(errno)?;
            let own = root.ipc.filter_table(&name.to_string_lossy(), &table).unwrap_or_default();
            return Ok(caller.answer_with_text(&own, close_on_exec)?);
        }
        if process_of(path).is_some() && directory.ends_with("net") && inode_column(name).is_some() {
            let message = Forwarded::SocketTable { call: caller.call, name: name.to_owned(), close_on_exec };
            self.files()
                .host
                .as_ref()
                .ok_or(Errno::NOSYS)?
                .send(&message, &[opened.as_fd()])
                .map_err(errno)?;
            return Ok(None);
        }
        Ok(caller.answer_with_file(opened, close_on_exec)?)
    }
}
