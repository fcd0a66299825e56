//! Lets corepack fetch the package manager that a `package.json` names.
//!
//! Left to itself, corepack goes to hosts of its own, one of which is no registry. So it is pointed at the
//! project's registry, where each manager is a package.

use std::collections::BTreeSet;

use aee_plan::quote;
use serde_json::Value;

use crate::init::project::{Project, read_text, sanitized_url};
use crate::init::{StarterPolicy, set_env};

const REGISTRY_VARIABLE: &str = "COREPACK_NPM_REGISTRY";
/// A user whose registry is a mirror has this set to the keys that it signs with.
const KEYS_VARIABLE: &str = "COREPACK_INTEGRITY_KEYS";
/// From this major version on, pnpm is a native program, which its package downloads when it is first run.
const FIRST_NATIVE_PNPM: u32 = 12;

/// The name of each package manager that the project names, with its major version if that is plain.
pub struct PackageManagers(BTreeSet<(String, Option<u32>)>);

impl PackageManagers {
    pub fn named_by(project: &Project) -> Self {
        let named = |manifest: Value| {
            let text = |pointer| manifest.pointer(pointer).and_then(Value::as_str);
            let engine = || {
                Some((
                    text("/devEngines/packageManager/name")?,
                    text("/devEngines/packageManager/version").unwrap_or_default(),
                ))
            };
            let (name, version) =
                text("/packageManager").and_then(|both| both.split_once('@')).or_else(engine)?;
            Some((name.to_owned(), version.split('.').next()?.parse().ok()))
        };
        let manifests = project.files(|name| name == "package.json");
        Self(manifests.filter_map(|path| named(serde_json::from_str(&read_text(path)).ok()?)).collect())
    }

    pub fn has(&self, manager: &str) -> bool {
        self.0.iter().any(|(name, _)| name == manager)
    }

    /// Adds the rules that corepack needs. `registry` is the project's default one.
    pub fn allow_fetching(&self, registry: Option<String>, starter: &mut StarterPolicy) {
        let packages: BTreeSet<_> =
            self.0.iter().flat_map(|(name, major)| packages_of(name, *major)).collect();
        let chosen = std::env::var(REGISTRY_VARIABLE).ok().and_then(|url| sanitized_url(&url));
        let Some(registry) = chosen.or(registry).filter(|_| !packages.is_empty()) else { return };
        starter.draft.comment("The package manager that package.json names, which corepack fetches.");
        starter.draft.rule(format!("cache {}", quote("~/.cache/node/corepack")));
        starter.draft.rule(set_env(REGISTRY_VARIABLE, &registry));
        if let Ok(keys) = std::env::var(KEYS_VARIABLE) {
            starter.draft.rule(set_env(KEYS_VARIABLE, &keys));
        }
        let rule = format!("allow npm install {}\n  packages", quote(&registry));
        starter.draft.list(&rule, packages.iter().map(|name| quote(name)));
    }
}

/// Returns the packages that a manager comes in. With no `major`, they are those of every version.
fn packages_of(manager: &str, major: Option<u32>) -> Vec<String> {
    match (manager, major) {
        ("npm", _) | ("pnpm", Some(..FIRST_NATIVE_PNPM)) | ("yarn", Some(..=1)) => vec![manager.to_owned()],
        ("pnpm", _) => {
            let processor = if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" };
            let native = format!("@pnpm/exe.linux-{processor}");
            vec![manager.to_owned(), format!("{native}-musl"), native]
        }
        ("yarn", Some(_)) => vec!["@yarnpkg/cli-dist".to_owned()],
        ("yarn", None) => vec![manager.to_owned(), "@yarnpkg/cli-dist".to_owned()],
        _ => Vec::new(),
    }
}
