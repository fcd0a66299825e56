//! The calls that nobody can make for the caller: `chdir`, `execve`, an `O_PATH` open, and adding an inotify watch.
//!
//! Where the kernel would find the right file by itself, the call goes on. Otherwise the tracer has the caller make it
//! again with the real path. Neither way can open or run what Landlock does not grant.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use aee_layout::Region;
use aee_plan::Access;
use rustix::fs::{self, AtFlags, FileType, OFlags};
use rustix::io::Errno;

use crate::caller::CURRENT_DIRECTORY;
use crate::files::decide::Stop;
use crate::files::resolve::{Found, Last};
use crate::files::{Outcome, Request, UNCHANGED_CALL};
use crate::questions::Question;
use crate::service::{Redirection, TemporaryLink};

/// The path is written below the caller's stack pointer, where a goroutine has little room.
const MAX_DIRECT_BYTES: usize = 200;
/// How much of a script the kernel reads for its `#!` line, and how many scripts may name one another there.
const FIRST_LINE_BYTES: usize = 256;
const MAX_INTERPRETERS: usize = 5;
const IN_DONT_FOLLOW: u64 = 0x0200_0000;

/// A path in a call's arguments.
pub struct Argument<'a> {
    pub position: usize,
    pub directory: i32,
    pub text: &'a Path,
    pub follows: bool,
}

impl Request<'_> {
    fn is_native(&self, argument: &Argument<'_>, found: &Found) -> Result<bool, Errno> {
        let &Argument { directory, text, follows, .. } = argument;
        Ok(match text.is_absolute() {
            true => self.files().leads_there_natively(fs::CWD, text, follows, found),
            false => {
                self.files().leads_there_natively(self.caller.descriptor(directory)?, text, follows, found)
            }
        })
    }

    /// `None` if the call needs the tracer, and a debugger has its place.
    pub(in crate::files) fn let_caller_reach(
        &self,
        argument: &Argument<'_>,
        found: &Found,
    ) -> Result<Option<Outcome>, Stop> {
        let root = self.root()?;
        found.existing()?;
        if self.is_native(argument, found)? {
            return Ok(Some(UNCHANGED_CALL));
        }
        if !root.traced.is_tracing(self.caller.call.thread) {
            return Ok(None);
        }
        let real = root.table.real(&found.path);
        let (path, link) =
            match real.parent().zip(real.file_name()).filter(|_| real.as_os_str().len() > MAX_DIRECT_BYTES) {
                Some((parent, name)) => {
                    self.link_to(parent, "d".as_ref()).map(|link| (link.path().join(name), Some(link)))?
                }
                None => (real, None),
            };
        Ok(Some(self.redirect(Redirection::Path {
            position: argument.position,
            path,
            _link: link,
            program: None,
        })))
    }

    fn link_to(&self, target: &Path, name: &OsStr) -> Result<TemporaryLink, Errno> {
        let root = self.root()?;
        let number = root.last_link.fetch_add(1, Ordering::Relaxed);
        TemporaryLink::new(root.links.join(number.to_string()).join(name), target)
    }

    pub(super) fn redirect(&self, redirection: Redirection) -> Outcome {
        Ok(self.root()?.traced.redirect(self.caller.call, redirection)?)
    }

    fn refuse_untraced(&self, path: &Path) -> Outcome {
        self.files().tell(Question::Untraced { call: self.name.to_owned(), path: path.into() });
        Err(Errno::ACCESS.into())
    }

    /// What follows `#!` in a file that the caller may run: the interpreter, and perhaps one argument.
    fn first_line(&self, found: &Found) -> Result<Option<Vec<OsString>>, Errno> {
        let (files, file, mut bytes) = (self.files(), found.existing()?, [0; FIRST_LINE_BYTES]);
        let opened =
            found.is(FileType::RegularFile).then(|| files.reopen(file, OFlags::NONBLOCK).ok()).flatten();
        let length = opened.and_then(|opened| rustix::io::read(opened, &mut bytes).ok()).unwrap_or(0);
        let Some(rest) =
            bytes.get(..length.min(FIRST_LINE_BYTES - 1)).and_then(|bytes| bytes.strip_prefix(b"#!"))
        else {
            return Ok(None);
        };
        let is_blank = |byte: &u8| b" \t".contains(byte);
        let trimmed = |mut text: &'_ [u8]| {
            while let Some((_, rest)) = text.split_first().filter(|(first, _)| is_blank(first)) {
                text = rest;
            }
            while let Some((_, rest)) = text.split_last().filter(|(last, _)| is_blank(last)) {
                text = rest;
            }
            text.to_vec()
        };
        let line = trimmed(rest.split(|byte| b"\n\0".contains(byte)).next().unwrap_or_default());
        let words = line.splitn(2, is_blank).map(|word| OsStr::from_bytes(&trimmed(word)).to_owned());
        Ok(Some(words.collect()).filter(|_| !line.is_empty()))
    }

    /// The checks that the kernel makes on a script, which it will not see.
    fn demand_runnable(&self, script: &Found) -> Result<(), Errno> {
        let files = self.files();
        let granted = match files.setup.regions.at(&script.path) {
            Region::Host(granted) => granted.has(Access::EXEC),
            Region::Own | Region::Outside => self.decider.is_granted(&script.path, Access::EXEC),
        };
        granted.then_some(()).ok_or(Errno::ACCESS)?;
        fs::accessat(&files.descriptors, script.existing()?.number(), fs::Access::EXEC_OK, AtFlags::empty())
    }
}

/// `chdir`, `chroot`, `inotify_add_watch` and `name_to_handle_at`.
pub fn reach(request: &Request<'_>) -> Outcome {
    let caller = request.caller;
    let flags = AtFlags::from_bits_retain(caller.word(4) as u32);
    let (position, directory, follows) = match request.name {
        "inotify_add_watch" => (1, CURRENT_DIRECTORY, caller.word(2) & IN_DONT_FOLLOW == 0),
        "name_to_handle_at" => (1, caller.int(0), flags.contains(AtFlags::SYMLINK_FOLLOW)),
        _ => (0, CURRENT_DIRECTORY, true),
    };
    let text = caller.text(caller.word(position))?;
    if text.as_os_str().is_empty() {
        return UNCHANGED_CALL;
    }
    let found = request.files().find(caller, directory, &text, Last::following(follows))?;
    let reached =
        request.let_caller_reach(&Argument { position, directory, text: &text, follows }, &found)?;
    reached.unwrap_or_else(|| request.refuse_untraced(&found.path))
}

/// The kernel would look for a script's interpreter among the host's files, so the broker reads that line itself.
pub fn execute(request: &Request<'_>) -> Outcome {
    let (files, caller, root) = (request.files(), request.caller, request.root()?);
    let (directory, text, next) = request.path_at(0)?;
    let judge = |found: Found| request.demand_executable(&found).map(|()| found);
    if text.as_os_str().is_empty() || (request.name == "execveat" && caller.int(4) != 0) {
        return crate::files::programs::execute(request);
    }
    let mut found = judge(files.find(caller, directory, &text, Last::Follow)?)?;
    let position = next - 1;
    found.existing()?;
    let mut is_native =
        request.is_native(&Argument { position, directory, text: &text, follows: true }, &found)?;
    let name = match directory {
        _ if text.is_absolute() => text.clone(),
        CURRENT_DIRECTORY => text.clone(),
        fd => Path::new("/dev/fd").join(fd.to_string()).join(&text),
    };
    let (mut scripts, mut words) = (Vec::new(), Vec::new());
    while let Some(line) = request.first_line(&found)? {
        if scripts.len() == MAX_INTERPRETERS {
            return Err(Errno::LOOP.into());
        }
        request
            .demand_runnable(&found)
            .or_else(|errno| if found.is_by_descriptor { Ok(()) } else { Err(errno) })?;
        let text = Path::new(line.first().ok_or(Errno::NOEXEC)?);
        let interpreter = judge(files.find(caller, CURRENT_DIRECTORY, text, Last::Follow)?)?;
        interpreter.existing()?;
        let argument = Argument { position, directory: CURRENT_DIRECTORY, text, follows: true };
        is_native &= request.is_native(&argument, &interpreter)?;
        scripts.push(std::mem::replace(&mut found, interpreter));
        words.splice(..0, line);
    }
    if is_native {
        return UNCHANGED_CALL;
    }
    if !root.traced.is_tracing(caller.call.thread) {
        return request.refuse_untraced(&scripts.first().unwrap_or(&found).path);
    }
    // The kernel names the process after the link.
    let link = request.link_to(&root.table.real(&found.path), text.file_name().ok_or(Errno::ACCESS)?)?;
    let path: PathBuf = link.path().to_owned();
    request.redirect(Redirection::Path { position, path, _link: Some(link), program: Some((name, words)) })
}
