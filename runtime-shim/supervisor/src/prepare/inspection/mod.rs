//! Prepares what inspected rules need before the launch: secrets, lockfiles, a CA that tools trust, and git's
//! remotes.
//!
//! None of these can be added later, so a reload can use only what was prepared here.

mod aws;
mod aws_keys;
mod browsers;
mod java_store;
mod nss;
mod pins;
mod remotes;
mod secret_command;
mod secret_search;
mod secrets;
mod sqlite;
mod system_trust;
mod trust;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use aee_confine::Context;
use aee_files::{Controls, Places};
use aee_gateway::{Authority, Inspection, Lockfile, Lockfiles, Secrets};
use aee_plan::{Effect, Pattern, WebRule};
use aee_registries::Lock;

pub use self::secrets::LoginCopies;
pub use self::system_trust::SystemTrust;
use crate::error::Error;
use crate::options::Options;

/// The variables that the command will start with.
pub type Environment = BTreeMap<OsString, OsString>;

/// Returns what the gateway needs to inspect requests. A policy with no inspected rule needs it too, so that a
/// denial can be explained in a reply, and a rule be added later.
///
/// Adds to `environment` and `controls` what the sandbox is given, and what is kept from it.
pub fn prepare(
    options: &Options,
    places: &Places,
    environment: &mut Environment,
    controls: &mut Controls,
) -> Result<(Inspection, LoginCopies), Error> {
    let (secrets, logins) = secrets::load(options, places, environment, controls)?;
    let rules = &options.plan.network.inspect;

    let lockfiles = read_lockfiles(rules, places, controls)?;
    let definitions = pins::read(options, places, controls)?.into();
    let authority = Authority::new().step("create the certificate authority")?;
    let is_all_inspected =
        !rules.is_empty() && options.plan.network.connect.iter().all(|rule| rule.effect == Effect::Deny);
    let system =
        options.system_trust.lock().ok().and_then(|mut read| read.take()).unwrap_or_else(SystemTrust::read);
    let added =
        trust::supply(system, authority.certificate(), is_all_inspected, environment, &mut controls.supplied);
    browsers::offer_chromium_policies(&added, controls);
    // Any other run keeps an empty home.
    if expects_inspection(options) {
        browsers::supply_nss_database(&added, &places.home, controls);
        browsers::supply_firefox_policies(authority.certificate(), environment, controls);
    }
    remotes::supply(rules, environment, &mut controls.supplied);

    let text = |path: &Path| path.to_string_lossy().into_owned();
    Ok((
        Inspection {
            authority,
            secrets: Secrets::new(secrets).into(),
            lockfiles: Lockfiles::new(lockfiles).into(),
            definitions,
            workspace: text(&places.workspace),
            home: text(&places.home),
        },
        logins,
    ))
}

/// Whether the run has an inspected rule, or is of a kind that gains rules as it goes.
fn expects_inspection(options: &Options) -> bool {
    let network = &options.plan.network;
    let has_rule = !network.inspect.is_empty() || !network.label_sources.inspect.is_empty();
    has_rule || options.ask || options.name.is_some() || options.stay.is_some() || options.learner.is_some()
}

/// Reads the lockfiles that `locked` names, each once for a kind of registry, and adds them to `controls`.
fn read_lockfiles(
    rules: &[WebRule],
    places: &Places,
    controls: &mut Controls,
) -> Result<Vec<Lockfile>, Error> {
    let mut lockfiles = Vec::<Lockfile>::new();
    for (rule, path) in rules.iter().flat_map(|rule| rule.locked.iter().map(move |path| (rule, path))) {
        let Some(kind) = rule.service.registry() else { continue };
        if lockfiles.iter().any(|known| (&known.path, known.lock.kind) == (path, kind)) {
            continue;
        }
        let refused = |aee_registries::Error { file, reason }| {
            let file = places.spell(&file);
            Error::Refused(format!("{}: cannot use the lockfile {file}: {reason}", rule.origin.rule))
        };
        let lock = Lock::read(&literal_path(places, path), kind).map_err(refused)?;
        controls.lockfiles.extend(lock.files.iter().map(|file| (rule.origin.clone(), file.clone())));
        lockfiles.push(Lockfile { path: path.clone(), lock });
    }
    Ok(lockfiles)
}

/// Returns the file that a pattern with no wildcard names.
pub fn literal_path(places: &Places, path: &Pattern) -> PathBuf {
    places.literal(path, Effect::Allow).pop().unwrap_or_default()
}

/// Returns where `into` puts `file`: in that directory, under its own name.
pub fn path_in_cache(places: &Places, into: &Pattern, file: &Path) -> PathBuf {
    literal_path(places, into).join(file.file_name().unwrap_or_default())
}

/// Returns whether `path` leads to a regular file. An I/O fault is an error, since it could conceal one.
pub fn is_file(path: &Path) -> Result<bool, aee_files::Error> {
    Ok(aee_files::ok_unless_fault(path.metadata(), path)?.is_some_and(|found| found.is_file()))
}
