//! Asks the host's git how it signs in the workspace, and has git inside sign in the same way.
//!
//! A setting is put in the environment only where the files inside would not give it, since there it overrides
//! every repository's own.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use aee_files::{View, find_outside, set_for_git};
use aee_plan::Access;
use aee_signing::PublicKey;

use super::keys::KeyName;

const FORMAT: &str = "gpg.format";
const KEY: &str = "user.signingkey";
const PROGRAM: &str = "gpg.ssh.program";
const SIGNS_COMMITS: &str = "commit.gpgsign";

/// These say when git signs, with what, and whose signatures it trusts.
const REPEATED: [&str; 6] =
    [FORMAT, KEY, SIGNS_COMMITS, "tag.gpgsign", "gpg.ssh.allowedsignersfile", "gpg.ssh.revocationfile"];

/// The settings on signing that are in force in the workspace, outside the sandbox.
pub struct GitSettings<'a> {
    view: &'a View,
    settings: BTreeMap<String, Setting>,
}

struct Setting {
    value: String,
    /// The sandbox can read the file that sets it.
    is_seen_inside: bool,
}

impl<'a> GitSettings<'a> {
    pub fn none(view: &'a View) -> Self {
        Self { view, settings: BTreeMap::new() }
    }

    /// Without a git that the sandbox cannot change, there are no settings.
    pub fn read(view: &'a View) -> io::Result<Self> {
        let workspace = &view.places.workspace;
        let Some(git) = find_outside("git", |path| view.could_plant(path)) else {
            return Ok(Self::none(view));
        };
        let wanted = ["--show-origin", "--get-regexp", r"^gpg\.|\.gpgsign$|^user\.signingkey$"];
        let listed = crate::programs::git_config(&git, workspace, &wanted.map(OsStr::new))?;
        let mut fields = listed.split('\0');
        let mut settings = BTreeMap::new();
        while let Some((origin, entry)) = fields.next().zip(fields.next()) {
            let (name, value) = entry.split_once('\n').unwrap_or((entry, "true"));
            let is_seen_inside = origin
                .strip_prefix("file:")
                .is_some_and(|file| permits(view, &workspace.join(file), Access::READ));
            settings.insert(name.to_owned(), Setting { value: value.to_owned(), is_seen_inside });
        }
        Ok(Self { view, settings })
    }

    fn value(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(|setting| &*setting.value)
    }

    /// Returns the key that git signs with, if that is an SSH key.
    pub fn key(&self) -> Option<KeyName> {
        let key = self.value(KEY).filter(|_| self.value(FORMAT) == Some("ssh"))?;
        let places = &self.view.places;
        Some(match key.strip_prefix("key::").or(key.starts_with("ssh-").then_some(key)) {
            Some(literal) => KeyName::Literal(literal.to_owned()),
            None => KeyName::File(places.workspace.join(crate::programs::anchored(key, places))),
        })
    }

    /// Whether git inside will try to sign each commit with that key.
    pub fn signs_commits_inside(&self) -> bool {
        let is_seen = |name: &&str| self.settings.get(*name).is_some_and(|setting| setting.is_seen_inside);
        let is_on = |value: &str| ["true", "yes", "on", "1"].contains(&&*value.to_ascii_lowercase());
        [FORMAT, KEY, SIGNS_COMMITS].iter().all(is_seen) && self.value(SIGNS_COMMITS).is_some_and(is_on)
    }

    /// Whether the policy grants the private key, or the user's own program for signing.
    pub fn signs_by_itself(&self, key: &KeyName) -> bool {
        let program = self.other_program().and_then(|program| {
            crate::programs::find(
                &crate::programs::anchored(program, &self.view.places),
                std::env::var_os("PATH").as_ref(),
            )
        });
        program.is_some_and(|program| permits(self.view, &program, Access::EXEC))
            || key
                .pair()
                .is_some_and(|[private, _]| private.exists() && permits(self.view, &private, Access::READ))
    }

    fn other_program(&self) -> Option<&str> {
        self.value(PROGRAM).filter(|program| *program != "ssh-keygen")
    }

    /// Replaces a program such as a password manager's, which would look for that manager and not for our agent.
    pub fn use_ssh_keygen(&self, environment: &mut BTreeMap<OsString, OsString>) {
        if self.other_program().is_some() {
            set_for_git(environment, PROGRAM, "ssh-keygen");
        }
    }

    /// Repeats the settings whose files the sandbox cannot read, as those that `includeIf` brings in. Commits
    /// would otherwise go silently unsigned. With `literal`, git gets that key in place of its file's name.
    pub fn repeat_unseen(&self, literal: Option<&PublicKey>, environment: &mut BTreeMap<OsString, OsString>) {
        for name in REPEATED {
            match (self.settings.get(name), literal) {
                (_, Some(public)) if name == KEY => set_for_git(environment, name, &format!("key::{public}")),
                (Some(setting), _) if !setting.is_seen_inside => {
                    set_for_git(environment, name, &setting.value)
                }
                _ => {}
            }
        }
    }
}

fn permits(view: &View, path: &Path, access: Access) -> bool {
    view.access(&aee_files::resolve(path).path).contains(access)
}
