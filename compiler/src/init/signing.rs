//! Offers the rules for signing commits, if the user's git signs with an SSH key.

use std::path::Path;

use aee_plan::quote;

use super::StarterPolicy;
use super::project::Project;

/// Offers `allow git sign`, and grants the list of signers that git checks a signature against.
pub fn offer(project: &Project, starter: &mut StarterPolicy) {
    let setting = |options: &[&str], key| {
        let arguments = [&["config", "--null", "--includes"], options, &[key]].concat();
        Some(project.stdout_of("git", &arguments, &project.top)?.trim_end_matches('\0').to_owned())
    };
    let Some(key) = setting(&["--path"], "user.signingkey") else { return };
    if setting(&[], "gpg.format").as_deref() != Some("ssh") {
        return;
    }
    let spelt = match key.starts_with("key::") || key.starts_with("ssh-") {
        true => quote(&Vec::from_iter(key.split_whitespace().take(2)).join(" ")),
        false => project.spell(&project.top.join(key)),
    };
    starter
        .draft
        .offer(format!("allow git sign {spelt}"), "to sign what it commits as you; it cannot log in");
    // The project's own settings are not consulted, since they could name any file of the user's.
    let signers = setting(&["--global", "--path"], "gpg.ssh.allowedSignersFile");
    if let Some(file) = signers.as_deref().map(Path::new).filter(|file| file.is_absolute() && file.is_file())
    {
        starter.rule_once(format!("allow read {}", project.spell(file)));
    }
}
