//! Starts a program by the sandbox's paths, in `landlock_only` mode.
//!
//! The kernel would look for a script's interpreter and a program's loader among the host's files, so the
//! broker reads those names itself. If any leads elsewhere, the caller is redirected to the last one, with
//! the arguments that it needs.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use aee_files::Region;
use aee_plan::Access;
use rustix::fs::{self, AtFlags, FileType, OFlags};
use rustix::io::Errno;

use super::redirect::PathArgument;
use crate::caller::AT_FDCWD;
use crate::files::decide::EarlyExit;
use crate::files::paths::{LastComponent, ResolvedPath};
use crate::files::scripts::{MAX_INTERPRETERS, first_line};
use crate::files::{CONTINUE_CALL, Outcome, Request};
use crate::questions::Obstacle;
use crate::service::Redirection;

/// This is enough for an ELF header and the usual program headers.
const START_BYTES: usize = 1024;
const MAX_PATH_BYTES: usize = 4096;

/// Serves `execve` and `execveat`.
pub fn execute(request: &Request<'_>) -> Outcome {
    let caller = request.caller;
    let (directory, text, next) = request.path_at(0)?;
    if text.as_os_str().is_empty() {
        return crate::files::programs::execute(request);
    }
    let follows = request.name == "execve" || caller.arg(4) as u32 & AtFlags::SYMLINK_NOFOLLOW.bits() == 0;
    let argument = PathArgument { position: next - 1, directory, text: &text, follows };
    let (mut found, mut is_native) = request.find_program(&argument)?;
    let first = found.path.clone();
    let mut words = Vec::new();
    for depth in 0.. {
        let file = match request.files().reopen(found.existing_file()?, OFlags::NONBLOCK) {
            // The kernel hides the memory of such a program, and with it the paths that it names.
            Err(Errno::ACCESS) => return request.give_up(&found.path, Obstacle::Unreadable),
            opened => File::from(opened?),
        };
        let mut start = vec![0; START_BYTES];
        let length = file.read_at(&mut start, 0).unwrap_or(0);
        start.truncate(length);
        let (line, is_script) = match first_line(&start) {
            Some(_) if depth == MAX_INTERPRETERS => return Err(Errno::LOOP.into()),
            Some(line) => (line, true),
            None => (Vec::from_iter(loader(&file, &start)), false),
        };
        let Some(text) = line.first().map(Path::new) else { break };
        let (next, is_in_place) =
            request.find_program(&PathArgument { directory: AT_FDCWD, text, follows: true, ..argument })?;
        if !is_script && is_in_place {
            break;
        }
        found = next;
        is_native &= is_in_place;
        words.splice(..0, line);
        if !is_script {
            break;
        }
    }
    if is_native {
        return CONTINUE_CALL;
    }
    if !request.is_traced() {
        return request.give_up(&first, Obstacle::Untraced);
    }
    let (path, link) = match text.file_name().filter(|_| follows) {
        // The kernel names the process after the link.
        Some(name) => {
            let link = request.link_to(&request.root()?.table.real(&found.path), name)?;
            (link.path().to_owned(), Some(link))
        }
        None => request.short_path_to(&found)?,
    };
    // The kernel would name it through a descriptor, which may be closed by the time an interpreter opens
    // that.
    let name = if directory == AT_FDCWD { text.clone() } else { first };
    request.redirect(Redirection::Path {
        position: argument.position,
        path,
        _link: link,
        program: Some((name, words)),
    })
}

impl Request<'_> {
    /// Finds a program, and whether the kernel would find it by itself. It makes the kernel's checks, since
    /// the kernel may never see the file.
    fn find_program(&self, argument: &PathArgument<'_>) -> Result<(ResolvedPath, bool), EarlyExit> {
        let files = self.files();
        let found = files.find(
            self.caller,
            argument.directory,
            argument.text,
            LastComponent::following(argument.follows),
        )?;
        let file = found.existing_file()?;
        self.demand_executable(&found)?;
        let is_granted = match files.setup.regions.at(&found.path) {
            _ if found.is_by_descriptor => true,
            Region::Host(granted) => granted.contains(Access::EXEC),
            Region::Own | Region::Outside => self.decider.is_granted(&found.path, Access::EXEC),
        };
        match file.facts.kind {
            FileType::Symlink => return Err(Errno::LOOP.into()),
            FileType::RegularFile if is_granted => {}
            _ => return Err(Errno::ACCESS.into()),
        }
        fs::accessat(&files.descriptors, file.fd_name(), fs::Access::EXEC_OK, AtFlags::empty())?;
        Ok(self.is_native(argument, &found).map(|is_native| (found, is_native))?)
    }
}

/// Returns the `PT_INTERP` of a 64-bit ELF program.
fn loader(file: &File, start: &[u8]) -> Option<OsString> {
    const PT_INTERP: u32 = 3;
    const PROGRAM_HEADER_BYTES: usize = 56;
    // The offsets of two fields of `Elf64_Ehdr`, and two of `Elf64_Phdr`.
    const E_PHOFF: usize = 32;
    const E_PHNUM: usize = 56;
    const P_OFFSET: usize = 8;
    const P_FILESZ: usize = 32;
    let word = |bytes: &[u8], at: usize| bytes.get(at..)?.first_chunk().copied().map(u64::from_ne_bytes);
    start.strip_prefix(b"\x7fELF\x02")?;
    let table = start.get(word(start, E_PHOFF)? as usize..)?;
    let count = word(start, E_PHNUM)? as u16;
    let mut headers = table.chunks_exact(PROGRAM_HEADER_BYTES).take(count.into());
    let header = headers.find(|header| header.starts_with(&PT_INTERP.to_ne_bytes()))?;
    let mut path = vec![0; MAX_PATH_BYTES.min(word(header, P_FILESZ)? as usize)];
    file.read_exact_at(&mut path, word(header, P_OFFSET)?).ok()?;
    Some(OsStr::from_bytes(path.split(|byte| *byte == 0).next()?).to_owned())
}
