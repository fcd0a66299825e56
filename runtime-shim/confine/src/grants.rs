//! Builds and enforces the Landlock rulesets of init and of the command.
//!
//! In namespaces, Landlock is a second barrier behind the mounts. For the host's sockets, and in
//! `landlock_only` mode, it is the only one.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use aee_plan::Access;
use landlock::{
    ABI, Access as _, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError, Scope, make_bitflags,
};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};

use crate::Mediation;

/// The newest Landlock ABI whose rights we use. Naming it keeps an update from changing a policy's meaning.
pub const NEWEST_ABI: u32 = 9;
/// The first Landlock ABI that governs connecting to a Unix socket by its path.
pub const SOCKET_ABI: u32 = 9;
/// The first Landlock ABI with scopes, which keep a sandbox from the host's processes and abstract sockets.
pub const SCOPE_ABI: u32 = 6;

/// The rights that the command gives up where the broker makes every write. It keeps the rights that only go
/// with an open file (`Truncate` and `IoctlDev`), since Landlock would otherwise look for them all the way up
/// to the root at each read.
const WRITING: BitFlags<AccessFs> = make_bitflags!(AccessFs::{
    WriteFile | RemoveDir | RemoveFile | MakeDir | MakeReg | MakeSock | MakeFifo | MakeSym | MakeChar | Refer
});

/// The two rulesets while they are being built. Both are `None` on a host without Landlock.
pub struct Rulesets<'a> {
    /// The command's domain is nested in init's, so the command can neither trace init nor read its
    /// descriptors.
    command: Option<RulesetCreated>,
    /// Init has a ruleset only if the broker makes file calls for the command.
    init: Option<RulesetCreated>,
    mediation: &'a Mediation,
    abi: ABI,
}

impl<'a> Rulesets<'a> {
    pub fn new(abi: u32, host_network: bool, mediation: &'a Mediation) -> io::Result<Self> {
        let scopes =
            if host_network { Scope::Signal | Scope::AbstractUnixSocket } else { Scope::Signal.into() };
        let abi = ABI::from(abi.min(NEWEST_ABI) as i32);
        let create = || {
            let ruleset = Ruleset::default()
                .set_compatibility(CompatLevel::HardRequirement)
                .handle_access(AccessFs::from_all(abi))?;
            if abi >= ABI::V6 { ruleset.scope(scopes)? } else { ruleset }.create()
        };
        let create_if = |is_wanted: bool| {
            (is_wanted && abi != ABI::Unsupported).then(create).transpose().map_err(to_io_error)
        };
        Ok(Self {
            command: create_if(true)?,
            init: create_if(*mediation != Mediation::None)?,
            mediation,
            abi,
        })
    }

    /// Grants `access` in both rulesets. `file` is what the sandbox has at `path`.
    pub fn add(&mut self, file: BorrowedFd<'_>, path: &Path, access: Access) -> io::Result<()> {
        self.add_rights(file, Some(path), rights_for(access))
    }

    pub fn add_for_init(&mut self, file: BorrowedFd<'_>, access: Access) -> io::Result<()> {
        let rights = rights_for(access) & self.rights_possible_on(file)?;
        add_rule(&mut self.init, file, rights)
    }

    fn rights_possible_on(&self, file: BorrowedFd<'_>) -> io::Result<BitFlags<AccessFs>> {
        let is_directory = FileType::from_raw_mode(fstat(file)?.st_mode).is_dir();
        Ok(if is_directory { AccessFs::from_all(self.abi) } else { AccessFs::from_file(self.abi) })
    }

    /// Lets init remove `tree`. Landlock checks the right to remove a directory on the directory `above` it.
    pub fn let_init_remove(&mut self, tree: BorrowedFd<'_>, above: BorrowedFd<'_>) -> io::Result<()> {
        add_rule(&mut self.init, tree, AccessFs::ReadDir | AccessFs::RemoveFile)?;
        add_rule(&mut self.init, above, AccessFs::RemoveDir.into())
    }

    /// Lets every directory under `root` be listed. Runtimes list the directories above their own, and only
    /// what is granted exists there.
    pub fn allow_listing(&mut self, root: BorrowedFd<'_>) -> io::Result<()> {
        self.add_rights(root, None, AccessFs::ReadDir.into())
    }

    /// Lets the command open POSIX message queues itself, since no rule narrows them.
    pub fn allow_message_queues(&mut self, queues: BorrowedFd<'_>) -> io::Result<()> {
        let rights = AccessFs::ReadFile | AccessFs::WriteFile;
        add_rule(&mut self.init, queues, rights).and_then(|()| add_rule(&mut self.command, queues, rights))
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
        self.add_rights(stream, None, read | write)
    }

    fn add_rights(
        &mut self,
        file: BorrowedFd<'_>,
        path: Option<&Path>,
        rights: BitFlags<AccessFs>,
    ) -> io::Result<()> {
        if self.command.is_none() || rights.is_empty() {
            return Ok(());
        }
        let rights = rights & self.rights_possible_on(file)?;
        let writes_itself = match self.mediation {
            Mediation::AllWrites(direct) => {
                path.is_some_and(|path| direct.iter().any(|exempt| exempt == path))
            }
            Mediation::None | Mediation::Some => true,
        };
        add_rule(&mut self.init, file, rights)?;
        add_rule(&mut self.command, file, if writes_itself { rights } else { rights & !WRITING })
    }

    pub fn enforce_on_init(&mut self) -> io::Result<()> {
        enforce(self.init.take())
    }

    pub fn enforce_on_command(self) -> io::Result<()> {
        enforce(self.command)
    }
}

fn rights_for(access: Access) -> BitFlags<AccessFs> {
    let each = [
        (Access::READ, AccessFs::ReadFile | AccessFs::ReadDir),
        (Access::WRITE, WRITING | AccessFs::Truncate | AccessFs::IoctlDev),
        (Access::EXEC, AccessFs::Execute.into()),
        (Access::SOCKET, AccessFs::ResolveUnix.into()),
    ];
    each.into_iter()
        .filter(|(one, _)| access.contains(*one))
        .fold(BitFlags::EMPTY, |all, (_, more)| all | more)
}

fn add_rule(
    ruleset: &mut Option<RulesetCreated>,
    file: BorrowedFd<'_>,
    rights: BitFlags<AccessFs>,
) -> io::Result<()> {
    let Some(ruleset) = ruleset.as_mut().filter(|_| !rights.is_empty()) else { return Ok(()) };
    ruleset.add_rule(PathBeneath::new(file.as_fd(), rights)).map(drop).map_err(to_io_error)
}

fn enforce(ruleset: Option<RulesetCreated>) -> io::Result<()> {
    ruleset.map(RulesetCreated::restrict_self).transpose().map(drop).map_err(to_io_error)
}

/// Restricts the caller, so that its signals reach only itself and its later descendants.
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
    restrict().map(drop).map_err(to_io_error)
}

fn to_io_error(error: RulesetError) -> io::Error {
    io::Error::from_raw_os_error(*landlock::Errno::from(error))
}
