//! Asks the host's git how it signs in the workspace, and has git inside sign in the same way.
//!
//! A setting is put in the environment only where the files inside would not give it, since there it overrides
//! every repository's own.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

use aee_files::{View, set_for_git};
use aee_plan::Access;
use aee_signing::PublicKey;

use super::keys::KeyName;

const FORMAT: &str = "gpg.format";
const KEY: &str = "user.signingkey";
const PROGRAM: &str = "gpg.ssh.program";
/// These say when git signs, with what, and whose signatures it trusts.
const REPEATED: [&str; 6] =
    [FORMAT, KEY, "commit.gpgsign", "tag.gpgsign", "gpg.ssh.allowedsignersfile", "gpg.ssh.revocationfile"];

/// The settings on signing that are in force in the workspace, outside the sandbox.
pub struct GitSettings<'a> {
    view: &'a View,
    search: OsString,
    settings: BTreeMap<String, Setting>,
}

struct Setting {
    value: String,
    /// The sandbox can read the file that sets it.
    is_seen_inside: bool,
}

impl<'a> GitSettings<'a> {
    /// Without a git on `search`, there are no settings.
    pub fn read(view: &'a View, search: &OsString) -> Self {
        let workspace = &view.places.workspace;
        let output = crate::programs::find("git".as_ref(), Some(search)).and_then(|git| {
            let mut command = Command::new(git);
            command.args([
                "config",
                "--null",
                "--show-origin",
                "--get-regexp",
                r"^gpg\.|\.gpgsign$|^user\.signingkey$",
            ]);
            command.current_dir(workspace).stdin(Stdio::null()).output().ok()
        });
        let listed =
            output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
        let mut fields = listed.split('\0');
        let mut settings = BTreeMap::new();
        while let Some((origin, entry)) = fields.next().zip(fields.next()) {
            let (name, value) = entry.split_once('\n').unwrap_or((entry, "true"));
            let is_seen_inside = origin
                .strip_prefix("file:")
                .is_some_and(|file| permits(view, &workspace.join(file), Access::READ));
            settings.insert(name.to_owned(), Setting { value: value.to_owned(), is_seen_inside });
        }
        Self { view, search: search.clone(), settings }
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

    /// Whether git inside knows that it is to sign with that key.
    pub fn is_seen_inside(&self) -> bool {
        [FORMAT, KEY]
            .iter()
            .all(|name| self.settings.get(*name).is_some_and(|setting| setting.is_seen_inside))
    }

    /// Whether the policy grants the private key, or the user's own program for signing.
    pub fn signs_by_itself(&self, key: &KeyName) -> bool {
        let program = self.other_program().and_then(|program| {
            crate::programs::find(&crate::programs::anchored(program, &self.view.places), Some(&self.search))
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
