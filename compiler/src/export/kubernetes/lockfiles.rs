//! Gathers the files that `locked` names, since the shim reads them at launch and a pod's workspace starts empty.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use aee_plan::{Anchor, Pattern, Plan, Segment, WebRule};
use aee_registries::{Lock, MAX_BYTES};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::{Compression, read::GzEncoder};

use crate::losses::{LossKind, Losses};

/// A file that the ConfigMap carries to the workspace.
pub struct Lockfile {
    /// Its key in the ConfigMap.
    pub key: String,
    /// Its path from the workspace.
    pub path: String,
    /// Its content, compressed with gzip and then in base64.
    pub packed: String,
}

/// Why a file that `locked` names is not exported.
#[derive(Debug, thiserror::Error)]
enum LeftOut {
    #[error("it is no plain file in this workspace")]
    Elsewhere,
    #[error("it has a URL with a login, which a ConfigMap must not contain")]
    Login,
    #[error(transparent)]
    Malformed(#[from] aee_registries::Error),
    #[error(transparent)]
    Unreadable(#[from] std::io::Error),
}

/// Returns the plan's lockfiles and pins that can be taken from `workspace`, and records the others as losses.
pub fn gather(plan: &Plan, workspace: &Path, losses: &mut Losses) -> Vec<Lockfile> {
    let mut files = BTreeMap::new();
    let mut seen = BTreeSet::new();
    for rule in &plan.network.inspect {
        for pattern in rule.locked.iter().filter(|pattern| seen.insert(*pattern)) {
            match pack_with_includes(rule, pattern, workspace) {
                Ok(packed) => files.extend(packed),
                Err(reason) => {
                    let why = format!(
                        "{pattern} is left out, and the pod cannot start until its volume has it: {reason}"
                    );
                    losses.add(rule.origin.rule.clone(), LossKind::NotCarried, why);
                }
            }
        }
    }
    let numbered = |(number, (path, packed))| Lockfile { key: format!("lockfile-{number}.gz"), path, packed };
    (1_usize..).zip(files).map(numbered).collect()
}

/// Returns the path and the packed content of one lockfile, and of each file that it includes.
fn pack_with_includes(
    rule: &WebRule,
    pattern: &Pattern,
    workspace: &Path,
) -> Result<Vec<(String, String)>, LeftOut> {
    let path = workspace.join(PathBuf::from_iter(pattern.segments.iter().filter_map(Segment::name)));
    if pattern.anchor != Anchor::Workspace || within(workspace, &path).is_none() {
        return Err(LeftOut::Elsewhere);
    }
    let files = match rule.service.registry() {
        Some(kind) => Lock::read(&path, kind)?.files,
        None => vec![path],
    };
    let pack = |file: &PathBuf| {
        let relative = within(workspace, file).ok_or(LeftOut::Elsewhere)?;
        let content = aee_load::read_at_most(file, MAX_BYTES as usize)?;
        if has_login(&String::from_utf8_lossy(&content)) {
            return Err(LeftOut::Login);
        }
        let mut packed = Vec::new();
        GzEncoder::new(&content[..], Compression::best()).read_to_end(&mut packed)?;
        Ok((relative, BASE64_STANDARD.encode(packed)))
    };
    files.iter().map(pack).collect()
}

/// Whether an HTTP or HTTPS URL in `text` has a user or a password, other than by a variable such as `${TOKEN}`.
fn has_login(text: &str) -> bool {
    let mut urls = ["http://", "https://"].into_iter().flat_map(|scheme| text.split(scheme).skip(1));
    urls.any(|rest| {
        let authority =
            rest.split(|c: char| c.is_whitespace() || "/\"'".contains(c)).next().unwrap_or_default();
        authority.rsplit_once('@').is_some_and(|(login, _)| !login.ends_with('}'))
    })
}

/// Returns a regular file's path from `workspace`. A link could put any of the user's files in the manifests,
/// so a path with one on the way gives `None`.
fn within(workspace: &Path, file: &Path) -> Option<String> {
    let mut steps = file.ancestors().take_while(|step| *step != workspace);
    if steps.any(Path::is_symlink) || !file.is_file() {
        return None;
    }
    let real = file.canonicalize().ok()?;
    let names = real.strip_prefix(workspace.canonicalize().ok()?).ok()?.iter().map(|name| name.to_str());
    Some(names.collect::<Option<Vec<_>>>()?.join("/"))
}
