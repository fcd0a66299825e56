//! Makes git reach an allowed repository over HTTP where its remote says SSH, which cannot be inspected.
//!
//! The repository's own configuration is not changed. The sandbox gets a file of `insteadOf` settings.

use std::collections::BTreeSet;

use aee_files::Supplied;
use aee_plan::{Effect, Host, Segment, Url, WebRule};

use super::Environment;

const SETTINGS: &str = "/dev/aee/git-remotes";
const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;

/// Adds the file of settings, and the variables that make git include it, if any rule allows a repository.
pub fn supply(rules: &[WebRule], environment: &mut Environment, supplied: &mut Vec<Supplied>) {
    let allowed = rules.iter().filter(|rule| rule.effect == Effect::Allow && rule.service.is_git());
    let sections: BTreeSet<_> = allowed.flat_map(|rule| &rule.urls).filter_map(config_section).collect();
    if !sections.is_empty() {
        supplied.push(Supplied {
            path: SETTINGS.into(),
            bytes: String::from_iter(sections).into_bytes().into(),
            stand_in: false,
        });
        aee_files::set_for_git(environment, "include.path", SETTINGS);
    }
}

/// Returns the `[url]` section that rewrites the SSH forms of `url`. Git rewrites by prefix, so it covers the
/// path up to the first wildcard or unusual character.
fn config_section(url: &Url) -> Option<String> {
    let Host::Name(host) = &url.endpoint.host else { return None };
    let spelt = |segment: &Segment| match segment {
        Segment::Name(name) => name.clone(),
        Segment::Glob(glob) => glob.0.join("*"),
        Segment::AnyDepth => "*".to_owned(),
    };
    let path = url.path.iter().map(spelt).collect::<Vec<_>>().join("/");
    let start: String =
        path.chars().take_while(|c| c.is_ascii_alphanumeric() || "-._~/".contains(*c)).collect();
    let (scheme, usual) = if url.secure { ("https", HTTPS_PORT) } else { ("http", HTTP_PORT) };
    let port =
        if url.endpoint.ports.contains(usual) { String::new() } else { format!(":{}", url.endpoint.ports.0) };
    let remotes = ["git@", ""].into_iter().flat_map(|user| {
        [("", ":"), ("", ":/"), ("ssh://", "/"), ("ssh://", ":22/"), ("git+ssh://", "/")]
            .map(|(scheme, after)| format!("\tinsteadOf = {scheme}{user}{host}{after}{start}\n"))
    });
    Some(format!("[url \"{scheme}://{host}{port}/{start}\"]\n{}", String::from_iter(remotes)))
}
