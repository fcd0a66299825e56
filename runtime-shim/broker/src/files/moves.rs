//! Judges the changes that give many files other names at once: moving a directory, and making or removing a
//! symbolic link.
//!
//! What lies beneath is looked at then. The change is refused if a name would enter or leave a denied place.

use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use aee_files::{Alias, Denial, Region};
use aee_history::EntryKind;
use aee_plan::{Access, Unless};
use rustix::fs::{self, FileType, Mode, OFlags, RenameFlags, ResolveFlags};
use rustix::io::Errno;

use super::decide::{Decider, EarlyExit};
use super::excuses::FileChange;
use super::paths::{FileHandle, ResolvedPath};
use super::resolve::list;
use crate::caller::read_link;
use crate::lock;
use crate::questions::Question;

/// The flags that open a directory for listing.
pub const LISTING: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// What to do at a directory that cannot be listed.
#[derive(Clone, Copy, PartialEq)]
pub enum IfUnlistable {
    Skip,
    Refuse,
}

impl Decider<'_> {
    /// Returns the entries beneath `directory` that are links, or that a rule would cover if the directory
    /// were at one of `places`.
    fn notable_beneath(
        &self,
        directory: &OwnedFd,
        places: &[&Path],
        closed: IfUnlistable,
    ) -> Result<Vec<(PathBuf, FileType)>, EarlyExit> {
        let places: Vec<_> = places.iter().filter(|place| self.is_host_path(place)).collect();
        for place in &places {
            self.await_aliases(place, Access::WRITE)?;
        }
        let positions: Vec<_> = places.iter().map(|place| self.rules.position(place)).collect();
        let mut notable = Vec::new();
        let mut waiting = vec![(PathBuf::new(), positions)];
        while let Some((above, positions)) = waiting.pop() {
            if !positions.iter().any(|position| self.rules.reaches_beneath(position)) {
                continue;
            }
            let opened = fs::openat2(
                directory,
                Path::new(".").join(&above),
                LISTING,
                Mode::empty(),
                ResolveFlags::NO_SYMLINKS,
            );
            let entries = match (
                opened.and_then(list),
                positions.iter().find_map(|position| self.rules.ahead(position).pop()),
            ) {
                (Err(Errno::ACCESS), _) if closed == IfUnlistable::Skip => continue,
                (Err(Errno::ACCESS), Some(rule)) => {
                    let name = places.first().map(|place| place.join(&above)).unwrap_or_default();
                    let why = Some("it cannot be listed, so it may hold a denied name".to_owned());
                    return Err(self.refusal(
                        &name.clone(),
                        Access::WRITE,
                        &Denial { rule, name, below: 0 },
                        why,
                    ));
                }
                (listed, _) => listed?,
            };
            for (name, kind) in entries {
                let path = above.join(&name);
                let mut positions = positions.clone();
                for position in &mut positions {
                    self.rules.step(position, &name);
                }
                if kind == FileType::Symlink
                    || positions.iter().any(|position| self.rules.is_covered(position))
                {
                    notable.push((path.clone(), kind));
                }
                if kind.is_dir() {
                    waiting.push((path, positions));
                }
            }
        }
        Ok(notable)
    }

    /// Fails if something beneath `directory` is denied once that is at `place`.
    pub fn refuse_if_denied_beneath(
        &self,
        directory: &OwnedFd,
        place: &Path,
        why: &str,
        closed: IfUnlistable,
    ) -> Result<(), EarlyExit> {
        for (rest, _) in self.notable_beneath(directory, &[place], closed)? {
            let path = place.join(rest);
            if let Some(denial) = self.applicable_denials(&path, Access::WRITE).first() {
                return Err(self.refusal(&path, Access::WRITE, denial, Some(why.to_owned())));
            }
        }
        Ok(())
    }

    /// Judges giving what is at `old` the name `new`, whose denials are `arriving`. Returns the aliases that
    /// the move makes.
    pub fn permit_move(
        &self,
        old: &ResolvedPath,
        new: &ResolvedPath,
        arriving: &[Denial<'_>],
    ) -> Result<Vec<Alias>, EarlyExit> {
        let file = old.existing_file()?;
        self.record_ref_write(&new.path)?;
        if !file.facts.kind.is_dir() {
            self.permit_departure_of_link(file, &old.path)?;
            return Ok(self.permit_arrival_of_link(file, &new.path)?.into_iter().collect());
        }
        if new.path.starts_with(&old.path) {
            // The kernel refuses this, or does nothing.
            return Ok(Vec::new());
        }
        let regions = &self.files.setup.regions;
        if regions.below(&old.path).any(|(_, region)| *region == Region::Own || !self.is_host_path(&old.path))
        {
            return Err(Errno::BUSY.into());
        }
        let mut aliases = Vec::new();
        let mut copies = Vec::new();
        let mut arrivals = Vec::new();
        for (rest, _) in self.notable_beneath(&file.fd, &[&old.path, &new.path], IfUnlistable::Refuse)? {
            let here = self.files.find_plain(&old.path.join(&rest))?;
            let there = new.path.join(&rest);
            self.permit_change(&here, &self.name_denials(&here.path, Access::WRITE)?, FileChange::Departure)?;
            self.permit_departure_of_link(here.existing_file()?, &here.path)?;
            self.keep_labels_of(&here)?;
            arrivals.push((here, ResolvedPath { path: there, ..ResolvedPath::default() }));
        }
        self.moving.replace(Some((new.path.clone(), old.path.clone())));
        // `unless new` is about the directory as it will be.
        let arriving =
            if arriving.is_empty() { Vec::new() } else { self.name_denials(&new.path, Access::WRITE)? };
        self.permit_change(new, &arriving, FileChange::NewDirectory)?;
        for (here, there) in &arrivals {
            let file = here.existing_file()?;
            let denials = self.name_denials(&there.path, Access::WRITE)?;
            match file.facts.kind {
                FileType::Directory => self.permit_change(there, &denials, FileChange::NewDirectory)?,
                FileType::RegularFile
                    if denials.iter().all(|denial| denial.rule.judges_git_files()) && !denials.is_empty() =>
                {
                    let (kind, bytes) = self.files.content(file)?;
                    self.permit_change(there, &denials, FileChange::Content(kind, &bytes))?;
                    copies.push((here, bytes));
                }
                _ => self.refuse_if_denied(there, Access::WRITE, &denials)?,
            }
            aliases.extend(self.permit_arrival_of_link(file, &there.path)?);
        }
        self.moving.take();
        for (here, bytes) in copies {
            // The sandbox may hold a descriptor that writes to the file that was judged.
            let entry = here.directory_entry()?;
            self.files.put_copy(
                here.existing_file()?,
                &bytes,
                (&entry.directory, &entry.name),
                RenameFlags::empty(),
            )?;
        }
        Ok(aliases)
    }

    /// Judges a link that gets the name `path`. It does nothing unless `file` is a link.
    pub fn permit_arrival_of_link(&self, file: &FileHandle, path: &Path) -> Result<Option<Alias>, EarlyExit> {
        match file.facts.kind {
            FileType::Symlink => self.permit_link(path, &read_link(&file.fd, "")?, None),
            _ => Ok(None),
        }
    }

    /// Judges a link that loses the name `path`. Without it, the files that a rule names through it would be
    /// open to the next run. It does nothing unless `file` is a link.
    pub fn permit_departure_of_link(&self, file: &FileHandle, path: &Path) -> Result<(), EarlyExit> {
        if file.facts.kind != FileType::Symlink
            || !self.is_host_path(path)
            || self.rules.aimed(&self.rules.position(path)).next().is_none()
        {
            return Ok(());
        }
        self.refuse_if_denied_through(path, &aee_files::try_resolve(path).or(Err(Errno::IO))?.path)
    }

    fn refuse_if_denied_through(&self, link: &Path, target: &Path) -> Result<(), EarlyExit> {
        match self.files.find_plain(target).ok().filter(|found| found.is(FileType::Directory)) {
            Some(found) => self.refuse_if_denied_beneath(
                &found.existing_file()?.fd,
                link,
                "that depends on a link which would change",
                IfUnlistable::Refuse,
            ),
            None => Ok(()),
        }
    }

    /// Judges a new link at `path`. `excused` is a denial of that name itself, which has let the link pass.
    pub fn permit_link(
        &self,
        path: &Path,
        target: &Path,
        excused: Option<&Denial<'_>>,
    ) -> Result<Option<Alias>, EarlyExit> {
        if !self.is_host_path(path) {
            return Ok(None);
        }
        let position = self.rules.position(path);
        let refuse = |denial: &Denial<'_>, why: &str| {
            Err(self.refusal(path, Access::WRITE, denial, Some(why.to_owned())))
        };
        let is_gits_test = is_test_link(path, target);
        let as_gitdir = self.applicable_denials(&path.join("config"), Access::WRITE);
        let as_gitdir =
            as_gitdir.iter().find(|denial| denial.rule.spares(Unless::Harmless) && denial.below == 0);
        if let Some(denial) = as_gitdir.filter(|_| !is_gits_test) {
            return refuse(denial, "a link there would give git another configuration");
        }
        let beneath =
            self.rules.an_alias_beneath(path).map(|real| self.applicable_denials(&real, Access::WRITE));
        if let Some(denial) = beneath.iter().flatten().next() {
            return refuse(denial, "a link at a denied name leads through it");
        }
        let aimed = self.rules.aimed(&position).max_by_key(|rule| rule.judges_git_files());
        let aimed = aimed.map(|rule| Denial { rule, name: path.to_owned(), below: 0 });
        let Some(denial) = excused.or(aimed.as_ref()) else { return Ok(None) };
        let resolved =
            aee_files::try_resolve(&path.parent().unwrap_or(path).join(target)).or(Err(Errno::IO))?;
        let mut names = target.components().skip_while(|name| !matches!(name, Component::Normal(_)));
        let may_change = resolved.links.iter().any(|link| self.is_granted(&link.at, Access::WRITE))
            || names.any(|name| name == Component::ParentDir);
        if may_change || (excused.is_none() && denial.rule.judges_git_files() && !is_gits_test) {
            return refuse(denial, "the rule could not follow a link there");
        }
        if excused.is_some() {
            // What a protected name leads to is obeyed in its place.
            let found = self.files.find_plain(&resolved.path).ok().filter(|found| found.file.is_some());
            let is_open = self.is_granted(&resolved.path, Access::WRITE)
                && self.applicable_denials(&resolved.path, Access::WRITE).is_empty();
            if let Some(found) = found.filter(|_| is_open) {
                let (kind, bytes) =
                    self.files.content(found.existing_file()?).unwrap_or((EntryKind::Directory, Vec::new()));
                if kind == EntryKind::Directory
                    || self.answer(Question::HasFile { path: found.path.clone().into(), kind }, &bytes)?
                        != Ok(true)
                {
                    return refuse(denial, "a sandbox could have written what that link leads to");
                }
                // The sandbox may hold a descriptor that writes to it.
                let entry = found.directory_entry()?;
                self.files.put_copy(
                    found.existing_file()?,
                    &bytes,
                    (&entry.directory, &entry.name),
                    RenameFlags::empty(),
                )?;
            }
        } else {
            self.refuse_if_denied_through(path, &resolved.path)?;
        }
        Ok((!self.files.setup.places.is_system(&resolved.path))
            .then(|| Alias { real: resolved.path, name: path.to_owned() }))
    }

    /// Notes that a directory of the user's has left its name. `is_whole` says that its contents went with
    /// it.
    pub fn note_gone(&self, found: &ResolvedPath, is_whole: bool) {
        if let Some(directory) =
            found.file.as_ref().filter(|file| file.facts.kind.is_dir() && self.is_host_path(&found.path))
        {
            let mut made = lock(&self.files.creations);
            if !made.files.contains(&directory.facts.id) {
                *made.former.entry(found.path.clone()).or_default() |= is_whole;
            }
        }
    }
}

/// Recognises the link that `git init` makes to try out the file system, and then removes.
fn is_test_link(path: &Path, target: &Path) -> bool {
    let is_random = |name: &[u8]| name.len() == "tXXXXXX".len() && name.starts_with(b"t");
    target == Path::new("testing") && path.file_name().is_some_and(|name| is_random(name.as_encoded_bytes()))
}
