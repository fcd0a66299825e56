//! Recognises a repository on GitHub or GitLab by its URL, for their built-in modules.
//!
//! No request is made, so a company's own server is known only if its name says what it is.

use aee_plan::quote;

/// The module for a repository's forge.
pub struct Forge {
    pub module: &'static str,
    /// The module's `repo`, and its `host` if that is not the default.
    pub arguments: String,
    pub host: String,
}

impl Forge {
    /// `url` has no user, query or `.git`. The modules know only HTTPS on its usual port.
    pub fn of(url: &str) -> Option<Self> {
        let (host, repository) = url.strip_prefix("https://")?.split_once('/')?;
        // In an argument, a `*` would be a wildcard.
        let is_plain = |name: &str| {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        if !is_plain(host) || !repository.split('/').all(is_plain) {
            return None;
        }
        // Both also serve SSH on port 443, under these names.
        let host = match host {
            "ssh.github.com" => "github.com",
            "altssh.gitlab.com" => "gitlab.com",
            other => other,
        };
        let is_named = |product| host.split(['.', '-']).any(|word| word == product);
        let (module, usual_host) = match repository.split('/').count() {
            2 if is_named("github") || host.ends_with(".ghe.com") => ("std.github", "github.com"),
            2.. if is_named("gitlab") => ("std.gitlab", "gitlab.com"),
            _ => return None,
        };
        let mut arguments = format!(" repo {}", quote(repository));
        if host != usual_host {
            arguments += &format!(" host {}", quote(host));
        }
        Some(Self { module, arguments, host: host.to_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::Forge;

    fn statement(url: &str) -> Option<String> {
        Forge::of(url).map(|forge| format!("use {}{}", forge.module, forge.arguments))
    }

    #[test]
    fn a_forge_is_known_by_its_host() {
        for (url, expected) in [
            ("https://github.com/acme/app", r#"use std.github repo "acme/app""#),
            ("https://ssh.github.com/acme/app.js", r#"use std.github repo "acme/app.js""#),
            ("https://acme.ghe.com/acme/app", r#"use std.github repo "acme/app" host "acme.ghe.com""#),
            ("https://gitlab.com/acme/web/app", r#"use std.gitlab repo "acme/web/app""#),
            ("https://gitlab.acme.example/a/b", r#"use std.gitlab repo "a/b" host "gitlab.acme.example""#),
        ] {
            assert_eq!(statement(url).as_deref(), Some(expected));
            assert!(aee_draft::is_valid(expected), "{expected}");
        }
    }

    #[test]
    fn what_a_module_cannot_name_exactly_is_no_forge() {
        for url in [
            "https://forge.example/acme/app",
            "http://github.com/acme/app",
            "https://gitlab.example:8443/acme/app",
            "https://github.com/acme/*",
            "https://github.com/acme/${host}",
            "https://github.com/acme",
            "https://github.com/acme/app/more",
            "https://gitlab.com/<token>/app",
        ] {
            assert_eq!(statement(url), None, "{url}");
        }
    }
}
