//! Turns the shim's `-p` arguments, sources and built plans alike, into one plan.
//!
//! A directory or a `.json` file is taken for a built plan, and anything else for a source. All sources are
//! compiled together, and the plans are then joined to the result.

use std::path::{Path, PathBuf};

use aee_lang::{File, Policy};
use aee_plan::{Architecture, FORMAT, Plan};
use serde::Deserialize;

use crate::compile::compile;
use crate::disk::{Disk, base_name, read_at_most};
use crate::render;

const MAX_PLAN_BYTES: usize = 512 << 20;
/// The file rules of a plan in an older format are migrated when it is read.
const FIRST_FORMAT_WITH_UNLESS: u32 = 6;

/// A loaded policy, ready for the shim to run.
pub struct Launch {
    pub plan: Plan,
    /// The policy that the sources give. It is `None` if a built plan is among the paths.
    pub policy: Option<Policy>,
    /// The files and directories that the plan came from, which the sandbox must not change.
    pub controls: Vec<PathBuf>,
    /// The compiler's warnings, rendered for a terminal.
    pub warnings: String,
}

/// Why a policy could not be loaded for a launch.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot read {}: {reason}", path.display())]
    Unreadable { path: PathBuf, reason: String },
    /// The string holds the rendered diagnostics.
    #[error("the policy has errors")]
    Policy(String),
    #[error("the policy is not within {}: {reason}", path.display())]
    Ceiling { path: PathBuf, reason: String, rendered: String },
    #[error(transparent)]
    Join(#[from] aee_backends::Error),
}

/// Why a built plan cannot be used. The text follows "cannot read PATH: ".
#[derive(Debug, thiserror::Error)]
enum PlanError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("it is larger than {} MiB", MAX_PLAN_BYTES >> 20)]
    TooLarge,
    #[error("it is not a plan that `aeepc build` wrote ({0})")]
    Damaged(#[from] serde_json::Error),
    #[error("it has format {0}, and this release reads formats 1 to {FORMAT}; install a newer aee")]
    UnknownFormat(u32),
    #[error("it was built for {}; build it again with --arch {}", .0.name(), Architecture::NATIVE.name())]
    OtherArchitecture(Architecture),
}

impl LoadError {
    /// Returns the diagnostics behind the error, rendered for a terminal. They may be empty.
    pub fn rendered(&self) -> &str {
        if let Self::Policy(rendered) | Self::Ceiling { rendered, .. } = self { rendered } else { "" }
    }
}

/// Loads the policy for a launch. With no paths, it is `std.agent`. A sandbox in direct mode, which is on the
/// host's network, gets `std.direct` too.
pub fn load_for_launch(paths: &[PathBuf], direct: bool) -> Result<Launch, LoadError> {
    let wanted =
        [("std.agent", paths.is_empty()), ("std.direct", direct)].into_iter().filter(|(_, wanted)| *wanted);
    load_with(paths, wanted.filter_map(|(name, _)| File::built_in(name)))
}

/// Loads `paths` and the sources in `more` as one policy.
pub fn load_with(paths: &[PathBuf], more: impl IntoIterator<Item = File>) -> Result<Launch, LoadError> {
    let mut disk = Disk::default();
    let mut roots = Vec::new();
    let mut plans = Vec::new();
    for path in paths {
        let unreadable = |reason: String| LoadError::Unreadable { path: path.clone(), reason };
        let name = if paths.len() == 1 { base_name(path) } else { path.to_string_lossy().into_owned() };
        if path.is_dir() || path.extension().is_some_and(|extension| extension == "json") {
            let file = if path.is_dir() { path.join("plan.json") } else { path.clone() };
            plans.push(
                read_plan(&file).map_err(|error| LoadError::Unreadable {
                    path: file.clone(),
                    reason: error.to_string(),
                })?,
            );
            let file = std::path::absolute(file).map_err(|error| unreadable(error.to_string()))?;
            // People review the views that `aeepc build` wrote beside the plan, so the sandbox must not
            // change those either.
            disk.paths_read.extend(
                aee_backends::OUTPUTS
                    .iter()
                    .map(|name| file.with_file_name(name))
                    .filter(|view| view.exists()),
            );
            disk.paths_read.push(file);
        } else {
            roots.push(disk.root(path, name).map_err(|error| unreadable(error.to_string()))?);
        }
    }
    roots.extend(more);
    let (first, warnings, policy) = match plans.pop_if(|_| roots.is_empty()) {
        Some(plan) => (plan, String::new(), None),
        None => {
            let compiled = compile(roots, &mut disk, Architecture::NATIVE);
            let rendered = render::human(&compiled.diagnostics, &compiled.policy.sources, false);
            match compiled.plan {
                Some(plan) => (plan, rendered, plans.is_empty().then_some(compiled.policy)),
                None => return Err(LoadError::Policy(rendered)),
            }
        }
    };
    let plan = plans.into_iter().try_fold(first, aee_backends::join)?;
    Ok(Launch { plan, policy, controls: disk.paths_read, warnings })
}

fn read_plan(path: &Path) -> Result<Plan, PlanError> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }
    let bytes = read_at_most(path, MAX_PLAN_BYTES)?;
    if bytes.len() > MAX_PLAN_BYTES {
        return Err(PlanError::TooLarge);
    }
    // An editor may have saved it with a byte-order mark.
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let Version { format } = serde_json::from_slice(bytes)?;
    if !(1..=FORMAT).contains(&format) {
        return Err(PlanError::UnknownFormat(format));
    }
    let mut plan: Plan = serde_json::from_slice(bytes)?;
    if plan.architecture != Architecture::NATIVE {
        return Err(PlanError::OtherArchitecture(plan.architecture));
    }
    // A plan that needs no migration keeps its format, so that its hash stays that of the stored file.
    if format < FIRST_FORMAT_WITH_UNLESS && aee_plan::migrate_file_rules(&mut plan.files.rules) {
        plan.format = FORMAT;
    }
    Ok(plan)
}
