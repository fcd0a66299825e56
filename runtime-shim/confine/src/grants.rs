//! The Landlock ruleset: a second wall behind the mounts, and the only one for host sockets or without namespaces.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use aee_plan::Access;
use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError, Scope, make_bitflags,
};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};

/// The newest version whose rights we use. Naming it keeps an update from changing a policy's meaning.
pub const NEWEST_ABI: u32 = 9;
/// The first version that governs connecting to a socket by its path.
pub const SOCKET_ABI: u32 = 9;
/// The first version that can keep a sandbox on the host's network from its abstract sockets.
pub const SCOPE_ABI: u32 = 6;

pub struct Grants {
    /// `None` on a host without Landlock.
    ruleset: Option<RulesetCreated>,
    abi: ABI,
}

impl Grants {
    pub fn new(abi: u32, host_network: bool) -> io::Result<Self> {
        let scopes =
            if host_network { Scope::Signal | Scope::AbstractUnixSocket } else { Scope::Signal.into() };
        let abi = ABI::from(abi.min(NEWEST_ABI) as i32);
        let create = || {
            let ruleset = Ruleset::default()
                .set_compatibility(CompatLevel::HardRequirement)
                .handle_access(AccessFs::from_all(abi))?;
            if abi >= ABI::V6 { ruleset.scope(scopes)? } else { ruleset }.create()
        };
        Ok(Self { ruleset: (abi != ABI::Unsupported).then(create).transpose().map_err(errno)?, abi })
    }

    pub fn add(&mut self, file: BorrowedFd<'_>, access: Access) -> io::Result<()> {
        let write = make_bitflags!(AccessFs::{
            WriteFile | Truncate | IoctlDev | RemoveDir | RemoveFile | MakeDir | MakeReg | MakeSock | MakeFifo | MakeSym | MakeChar | Refer
        });
        let rights = [
            (Access::READ, AccessFs::ReadFile | AccessFs::ReadDir),
            (Access::WRITE, write),
            (Access::EXEC, AccessFs::Execute.into()),
            (Access::SOCKET, AccessFs::ResolveUnix.into()),
        ];
        self.add_rights(
            file,
            rights
                .into_iter()
                .filter(|(one, _)| access.has(*one))
                .fold(BitFlags::EMPTY, |all, (_, more)| all | more),
        )
    }

    /// Runtimes list the directories above their own. Only what is granted exists, so all may be listed.
    pub fn allow_listing(&mut self, root: BorrowedFd<'_>) -> io::Result<()> {
        self.add_rights(root, AccessFs::ReadDir.into())
    }

    /// Lets a redirected stream be opened again as /dev/stdout and the like, in the mode that it has.
    pub fn allow_reopening(&mut self, stream: BorrowedFd<'_>) -> io::Result<()> {
        if FileType::from_raw_mode(fstat(stream)?.st_mode) != FileType::RegularFile {
            return Ok(());
        }
        let mode = fcntl_getfl(stream)? & OFlags::ACCMODE;
        let read = if mode == OFlags::WRONLY { BitFlags::EMPTY } else { AccessFs::ReadFile.into() };
        let write =
            if mode == OFlags::RDONLY { BitFlags::EMPTY } else { AccessFs::WriteFile | AccessFs::Truncate };
        self.add_rights(stream, read | write)
    }

    fn add_rights(&mut self, file: BorrowedFd<'_>, rights: BitFlags<AccessFs>) -> io::Result<()> {
        let Some(ruleset) = self.ruleset.as_mut().filter(|_| !rights.is_empty()) else { return Ok(()) };
        let directory = FileType::from_raw_mode(fstat(file)?.st_mode).is_dir();
        let rights =
            rights & if directory { AccessFs::from_all(self.abi) } else { AccessFs::from_file(self.abi) };
        if !rights.is_empty() {
            ruleset.add_rule(PathBeneath::new(file.as_fd(), rights)).map_err(errno)?;
        }
        Ok(())
    }

    pub fn enforce(self) -> io::Result<()> {
        self.ruleset.map(RulesetCreated::restrict_self).transpose().map(drop).map_err(errno)
    }
}

/// Keeps the caller's signals to itself and its later descendants.
pub fn scope_signals() -> io::Result<()> {
    let root = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, rustix::fs::Mode::empty())?;
    // A ruleset that is silent on `Refer` forbids it.
    let restrict = || {
        Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(AccessFs::Refer)?
            .scope(Scope::Signal)?
            .create()?
            .add_rule(PathBeneath::new(&root, AccessFs::Refer))?
            .restrict_self()
    };
    restrict().map(drop).map_err(errno)
}

fn errno(error: RulesetError) -> io::Error {
    io::Error::from_raw_os_error(*landlock::Errno::from(error))
}
