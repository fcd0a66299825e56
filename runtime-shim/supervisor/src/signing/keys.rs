//! Finds the keys that `git sign` rules name, and the files that hold their private halves.
//!
//! Keys are compared by their public halves, so a `deny` holds however a key is spelt.

use std::path::{Component, Path, PathBuf};

use aee_confine::{MountKind, MountStep};
use aee_files::{Controls, Places, Unenforced, View, ok_unless_fault, supply_late};
use aee_plan::{Access, Effect, Origin, SigningKey, SigningRule, quote};
use aee_signing::{Key, KeyError, KeyFile, PublicKey};

use crate::error::Error;

/// At most this many entries of `~/.ssh` are searched for a key's private half.
const MAX_SEARCHED_FILES: usize = 1000;

/// A key as a rule or git's settings name it on this host.
#[derive(Clone)]
pub enum KeyName {
    File(PathBuf),
    /// The key's type, its Base64, and any comment.
    Literal(String),
}

/// The rule that allows a key.
pub struct KeyLabel {
    pub origin: Origin,
    pub name: KeyName,
    /// The key as the rule spells it.
    pub spelt: String,
}

/// A key that the sandbox may not sign with.
pub struct Unallowed {
    /// The key as a rule would spell it.
    pub key: String,
    /// The `deny` that names it, if one does.
    pub denial: Option<Box<Origin>>,
}

impl Unallowed {
    /// Says why git will fail to sign, unless a `quiet` rule is the cause.
    pub fn notice(&self) -> Option<String> {
        let Self { key, denial } = self;
        let why = match denial {
            Some(origin) if origin.quiet => return None,
            Some(origin) => format!("{origin} denies"),
            None => format!("no rule names; to allow it, add: allow git sign {key}"),
        };
        Some(format!("git signs with {key} here, which {why}"))
    }
}

pub struct Keys {
    pub allowed: Vec<Key<KeyLabel>>,
    denied: Vec<(PublicKey, Origin)>,
}

impl Keys {
    /// Adds each private key's file to the hidden `controls`, and each public one's to the read-only ones, since
    /// that says which key a later run may use.
    pub fn find(
        rules: &[SigningRule],
        places: &Places,
        controls: &mut Controls,
        unenforced: &mut Vec<Unenforced>,
    ) -> Result<Self, Error> {
        let mut keys = Self { allowed: Vec::new(), denied: Vec::new() };
        for (rule, key) in rules.iter().flat_map(|rule| rule.keys.iter().map(move |key| (rule, key))) {
            let name = match key {
                SigningKey::File(path) => {
                    KeyName::File(places.literal(path, Effect::Allow).pop().unwrap_or_default())
                }
                SigningKey::Literal(text) => KeyName::Literal(text.clone()),
            };
            let mut private_files = Vec::new();
            if let (Some([private, public]), Effect::Allow) = (name.pair(), rule.effect) {
                controls.read_only.push(public);
                // A file that is missing now is hidden too, since the user may put it there during the run.
                if ok_unless_fault(private.metadata(), &private)?.is_none_or(|found| !found.is_dir()) {
                    private_files.push(private);
                }
            }
            match (name.public_key(), rule.effect) {
                (Ok(public), Effect::Allow) => {
                    private_files.extend(usual_private_files(&public, private_files.first(), &places.home));
                    let is_private =
                        |file: &&PathBuf| matches!(KeyFile::read(file), Ok(KeyFile::Private { .. }));
                    let private_file =
                        private_files.iter().find(is_private).or(private_files.first()).cloned();
                    let label = KeyLabel { origin: rule.origin.clone(), name, spelt: key.to_string() };
                    keys.allowed.push(Key { public, private_file, label });
                }
                (Ok(public), Effect::Deny) => keys.denied.push((public, rule.origin.clone())),
                // A `deny` of a key that this host does not have forbids nothing.
                (Err(KeyError::Unreadable(error)), Effect::Deny)
                    if error.kind() == std::io::ErrorKind::NotFound => {}
                (Err(error), _) => unenforced
                    .push(Unenforced { origin: rule.origin.clone(), reason: format!("{key} {error}") }),
            }
            controls.hidden.extend(private_files);
        }
        let mut listed = Vec::from_iter(keys.denied.iter().map(|(public, _)| public.clone()));
        keys.allowed.retain(|key| {
            let is_new = !listed.contains(&key.public);
            listed.push(key.public.clone());
            is_new
        });
        Ok(keys)
    }

    /// Returns the public key that `name` stands for, if the sandbox may sign with it.
    pub fn judge(&self, name: &KeyName, places: &Places) -> Result<PublicKey, Unallowed> {
        let public = name.public_key().ok();
        let denial = self.denied.iter().find(|(denied, _)| Some(denied) == public.as_ref());
        let key = match name {
            KeyName::File(path) => places.spell(path),
            KeyName::Literal(text) => {
                quote(&format!("key::{}", Vec::from_iter(text.split_whitespace().take(2)).join(" ")))
            }
        };
        let unallowed = Unallowed { key, denial: denial.map(|(_, origin)| Box::new(origin.clone())) };
        public.filter(|public| self.allowed.iter().any(|key| key.public == *public)).ok_or(unallowed)
    }
}

impl KeyName {
    /// Returns the file of the private key, and then that of the public one.
    pub fn pair(&self) -> Option<[PathBuf; 2]> {
        let Self::File(path) = self else { return None };
        Some(match path.extension().is_some_and(|end| end == "pub") {
            true => [path.with_extension(""), path.clone()],
            false => [path.clone(), path.with_added_extension("pub")],
        })
    }

    /// Reads the named file, or the other of its pair where that one is missing or does not show the public key.
    fn public_key(&self) -> Result<PublicKey, KeyError> {
        let read = |path: &Path| match KeyFile::read(path)? {
            KeyFile::Public(public) | KeyFile::Private { public: Some(public), .. } => Ok(public),
            KeyFile::Private { public: None, .. } => Err(KeyError::NoPublicHalf),
        };
        match self {
            Self::Literal(text) => PublicKey::parse(text),
            Self::File(path) => read(path).or_else(|error| {
                let other = self.pair().into_iter().flatten().find(|other| other != path);
                let other = other.filter(|_| !matches!(error, KeyError::NotAKey));
                other.and_then(|other| read(&other).ok()).ok_or(error)
            }),
        }
    }

    /// Puts `public` where `ssh-keygen` looks for it under this name, if the sandbox does not have the host's
    /// directory there. Returns whether the name then leads `ssh-keygen` to a public key with no denial.
    pub fn show(&self, public: &PublicKey, view: &View, steps: &mut Vec<MountStep>) -> bool {
        let (Self::File(named), Some([_, file])) = (self, self.pair()) else { return true };
        let home = &view.places.home;
        let inside =
            file.strip_prefix(home).map_or(file.clone(), |rest| aee_files::resolve(home).path.join(rest));
        let is_plain = !inside.components().any(|part| part == Component::ParentDir);
        let found = aee_files::resolve(named);
        let is_readable = found.kind.is_some()
            && view.access(&found.path).contains(Access::READ)
            && found.links.iter().all(|link| view.shows_link(&link.at));
        is_readable
            || (is_plain
                && supply_late(steps, &inside, MountKind::File(format!("{public}\n").into_bytes().into())))
    }
}

/// Returns the files in `~/.ssh` that hold the private half of `public`, whatever the rule calls the key.
/// `named` is the rule's own private file.
fn usual_private_files(public: &PublicKey, named: Option<&PathBuf>, home: &Path) -> Vec<PathBuf> {
    let entries =
        std::fs::read_dir(home.join(".ssh")).into_iter().flatten().flatten().take(MAX_SEARCHED_FILES);
    let is_private = |path: &PathBuf| matches!(KeyFile::read(path), Ok(KeyFile::Private { .. }));
    let private = entries.map(|entry| entry.path()).filter(is_private);
    let (mut found, others): (Vec<_>, Vec<_>) =
        private.partition(|path| KeyName::File(path.clone()).public_key().is_ok_and(|own| own == *public));
    // A key in PEM format does not show its public half, so a copy of one is known only by its bytes.
    let known = found.iter().chain(named.filter(|path| is_private(path)));
    let contents = Vec::from_iter(known.filter_map(|path| std::fs::read(path).ok()));
    found.extend(
        others.into_iter().filter(|path| std::fs::read(path).is_ok_and(|own| contents.contains(&own))),
    );
    found
}
