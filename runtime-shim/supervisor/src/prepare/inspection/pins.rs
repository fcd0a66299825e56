//! Reads the files that pin tools, prompts and agent cards, and keeps the sandbox from changing them.

use aee_files::{Controls, Places, resolve};
use aee_gateway::{Definitions, PinFile};
use aee_plan::WebRule;

use crate::error::Error;
use crate::options::Options;

/// Returns the pins of this run's servers. The file of another stdio server is only protected.
pub fn read(options: &Options, places: &Places, controls: &mut Controls) -> Result<Definitions, Error> {
    let network = &options.plan.network;
    let rules = network.inspect.iter().chain(&network.stdio).filter(|rule| !rule.service.is_registry());
    let is_used = |rule: &WebRule| {
        rule.servers.is_empty() || options.server.as_ref().is_some_and(|name| rule.servers.contains(name))
    };
    let to_write = options.pinning.as_ref().map(|pinning| resolve(&pinning.path).path);
    controls.read_only.extend(options.pinning.as_ref().map(|pinning| pinning.path.clone()));
    let mut files = Vec::new();
    for (rule, pattern) in rules.flat_map(|rule| rule.locked.iter().map(move |pattern| (rule, pattern))) {
        let path = places.literal(pattern, rule.effect).pop().unwrap_or_default();
        controls.read_only.push(path.clone());
        if !is_used(rule) || files.iter().any(|(known, _)| known == pattern) {
            continue;
        }
        let refused = |error| {
            let (rule, file) = (&rule.origin.rule, places.spell(&path));
            Error::Refused(format!(
                "{rule}: cannot use the pins in {file}: {error}; `--pin FILE` writes them"
            ))
        };
        let is_to_write = to_write.as_ref() == Some(&resolve(&path).path);
        files.push((
            pattern.clone(),
            (!is_to_write).then(|| PinFile::read(&path)).transpose().map_err(refused)?,
        ));
    }
    Ok(Definitions::new(files, options.pinning.clone()))
}
