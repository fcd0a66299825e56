//! Watches what matters in a git directory besides its protected files: their locks, and the refs.
//!
//! A change of refs is put on record before it is made.

use std::path::{Path, PathBuf};

use aee_files::Denial;
use aee_plan::Access;

use super::decide::{Decider, EarlyExit};
use super::paths::ResolvedPath;
use crate::lock;
use crate::questions::Question;

impl Decider<'_> {
    /// Returns the denial of the file that `path` is the lock of. Git outside renames such a lock into place,
    /// unjudged.
    pub fn locked_denial(&self, path: &Path) -> Option<Denial<'_>> {
        let locked = Some(path)
            .filter(|path| path.extension().is_some_and(|end| end == "lock") && self.is_host_path(path))?;
        self.applicable_denials(&locked.with_extension(""), Access::WRITE)
            .into_iter()
            .find(|denial| !denial.rule.is_absolute())
    }

    /// Fails for a lock of a protected file that the sandbox did not make.
    pub fn demand_own_lock(&self, found: &ResolvedPath) -> Result<(), EarlyExit> {
        let Some((file, denial)) =
            found.file.as_ref().and_then(|file| Some((file, self.locked_denial(&found.path)?)))
        else {
            return Ok(());
        };
        if lock(&self.files.creations).files.contains(&file.facts.id) {
            return Ok(());
        }
        Err(self.refusal(
            &found.path,
            Access::WRITE,
            &denial,
            Some("git outside the sandbox holds this lock, or has left it; remove it there".to_owned()),
        ))
    }

    /// Like `record_ref_write`, but for removing a name, which may uncover another value of a ref.
    pub fn record_ref_removal(&self, path: &Path) -> Result<(), EarlyExit> {
        // Once every packed ref counts as written, removing a loose one adds nothing. `git gc` removes
        // thousands.
        let gitdir = path.ancestors().find(|above| above.ends_with("refs")).and_then(Path::parent);
        let is_on_record = |gitdir: &Path| {
            !self
                .files
                .is_unreported(&Question::RefsChange { gitdir: gitdir.into(), place: "packed-refs".into() })
        };
        if gitdir.is_some_and(is_on_record) { Ok(()) } else { self.record_ref_write(path) }
    }

    /// Puts it on record that the sandbox is about to write at `path`, if git keeps refs there.
    pub fn record_ref_write(&self, path: &Path) -> Result<(), EarlyExit> {
        let is_lock = path.extension().is_some_and(|end| end == "lock");
        if !self.files.coverage.scope.history || is_lock || !self.is_host_path(path) {
            return Ok(());
        }
        let known = &self.files.setup.repositories;
        // Most paths are told apart by their bytes, which is much quicker than by their names.
        let has =
            |part: &[u8]| path.as_os_str().as_encoded_bytes().windows(part.len()).any(|own| own == part);
        let may_hold_one = |gitdir: &PathBuf| {
            gitdir.as_os_str().as_encoded_bytes().starts_with(path.as_os_str().as_encoded_bytes())
        };
        if !has(b"ref") && !has(b"HEAD") && !known.iter().any(may_hold_one) {
            return Ok(());
        }
        let holds_refs = |place: &&Path| {
            ["refs", "packed-refs", "reftable", "HEAD"].iter().any(|name| place.ends_with(name))
        };
        let is_repository = |gitdir: &&Path| {
            known.iter().any(|one| one == gitdir)
                || gitdir.join("objects").is_dir()
                || self.rules.protects_repository(gitdir)
        };
        // A linked worktree's own refs belong to the repository that it is in.
        let shared = |own| {
            Some(own)
                .and_then(Path::parent)
                .filter(|all| all.ends_with("worktrees"))
                .and_then(Path::parent)
                .unwrap_or(own)
        };
        let around =
            path.ancestors().filter(holds_refs).filter_map(Path::parent).map(shared).filter(is_repository);
        for gitdir in
            around.chain(known.iter().map(PathBuf::as_path).filter(|gitdir| gitdir.starts_with(path)))
        {
            let place = path.strip_prefix(gitdir).unwrap_or("".as_ref());
            let place = if place.starts_with("reftable") { "reftable".as_ref() } else { place };
            self.record(|| Question::RefsChange { gitdir: gitdir.into(), place: place.into() })?;
        }
        Ok(())
    }
}
