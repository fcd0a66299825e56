//! Writes the rules of a coding agent's settings on top of that agent's module.
//!
//! The settings bind the agent's tools and commands, and a policy binds the agent itself too. So a deny that
//! would cut the agent off from its own files or its provider spares those, and says so.

use super::document::Node;
use super::paths::PolicyPath;
use super::{Import, Result, comma_list, globs, malformed};
use aee_draft::is_valid;

/// Paths are compared in pairs, so their number is limited.
pub const MAX_PATHS: usize = 1000;
/// An agent, its runtime or its cache is usually in one of these.
const INSTALLATIONS: [&str; 7] = [
    "/usr/bin",
    "/usr/local/bin",
    "~/.aee",
    "~/.local/bin",
    "~/.local/share/claude",
    "~/.npm-global",
    "~/.nvm",
];

/// Agents keep their logins and conversations here, so a wide grant leaves these out.
const LOGINS: [&str; 3] = ["~/.claude", "~/.claude.json", "~/.codex"];

/// A coding agent that has a module in `std`.
pub struct Agent {
    pub name: &'static str,
    pub module: &'static str,
    /// The files and directories with its login and conversations, which its module keeps out.
    pub own_paths: &'static [&'static str],
    /// The user's settings, of which its module brings a copy.
    pub settings: &'static str,
    /// The hosts that its module opens.
    pub hosts: &'static [&'static str],
}

/// What a grant allows. Each includes those before it.
#[derive(Clone, Copy, PartialEq)]
pub enum Actions {
    Read,
    Exec,
    Write,
}

impl Actions {
    fn words(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Exec => "exec",
            Self::Write => "write, exec",
        }
    }
}

/// An `allow` on files.
pub struct Grant {
    pub line: usize,
    pub actions: Actions,
    pub path: PolicyPath,
}

/// A `deny` on files.
pub struct Denial {
    pub line: usize,
    pub denies_reading: bool,
    pub path: PolicyPath,
    /// The paths in it that the source opens again.
    pub spared: Vec<PolicyPath>,
}

/// Fails if there are too many paths to compare.
pub fn limit_paths(line: usize, count: usize) -> Result<()> {
    if count > MAX_PATHS {
        return malformed(line, format!("these settings make more than {MAX_PATHS} rules on paths"));
    }
    Ok(())
}

fn except<'a>(paths: impl IntoIterator<Item = &'a PolicyPath>) -> String {
    let distinct = std::collections::BTreeSet::from_iter(paths);
    comma_list(" except ", distinct.into_iter().map(PolicyPath::to_string))
}

impl Agent {
    /// Writes the `use` of the module, and records how that differs from any settings.
    pub fn start(&self, line: usize, command: &str, import: &mut Import) {
        let Self { name, module, .. } = self;
        import.draft.comment(&format!("Start it with: aee-shim run -p policy.aee -- {command}"));
        import.draft.rule(format!("use {module}"));
        import.not_carried(line, format!("`{module}` hides the project's .env files, and the files and variables that no rule names; a denial gives the line to add"));
        import.permits_more(line, format!("`{module}` lets every program inside use {name}'s login, settings and cache, and a /tmp and home of the sandbox's own"));
    }

    /// Records the top-level keys that have not been read. There are hundreds, and most are preferences.
    pub fn leave_other_settings(&self, top: &Node, import: &mut Import) -> Result<()> {
        let rest = top.dismiss_rest()?;
        if let Some((line, _)) = rest.first() {
            let keys = comma_list("", rest.iter().map(|(_, key)| format!("`{key}`")));
            import.permits_more(*line, format!("no rule is made from {keys}, so any restriction there holds only as far as {} itself enforces it", self.name));
        }
        Ok(())
    }

    fn own_paths(&self) -> impl Iterator<Item = PolicyPath> {
        self.own_paths.iter().copied().map(PolicyPath::new)
    }

    /// Whether the agent could not start if `path` were denied to it.
    fn needs(&self, path: &PolicyPath) -> bool {
        let needed = self.own_paths().chain(INSTALLATIONS.map(PolicyPath::new));
        !path.is_in_workspace()
            && needed
                .chain([PolicyPath::new(self.settings), PolicyPath::workspace()])
                .any(|one| path.covers(&one))
    }

    /// Writes the rules on files. The module already grants the workspace.
    pub fn write_files(&self, grants: &[Grant], denials: &[Denial], import: &mut Import) {
        // Nothing outside the workspace is readable without a grant, so these are taken out of the grants.
        let (withheld, denied): (Vec<_>, Vec<_>) =
            denials.iter().partition(|denial| denial.denies_reading && self.needs(&denial.path));
        import.draft.paragraph();
        for grant in grants.iter().filter(|grant| !grant.path.is_in_workspace()) {
            self.write_grant(grant, &withheld, import);
        }
        import.draft.paragraph();
        for Denial { line, path, .. } in withheld {
            import.permits_more(*line, format!("{path} is hidden but for the workspace and what `{}` grants there, which {} needs to start", self.module, self.name));
        }
        let here = PolicyPath::current_directory();
        for Denial { line, denies_reading, path, spared } in denied {
            let action = if *denies_reading { "read" } else { "write" };
            if !path.is_in_workspace() && path.covers(&here) {
                import.not_carried(*line, format!("the current directory lies inside {path}, so as a workspace it is denied too; `except \".\"` lets it back in"));
            }
            let exact = format!("deny {action} {path}{}", except(spared));
            if is_valid(&exact) {
                import.rule(*line, exact);
            } else {
                import.not_carried(*line, format!("the exceptions to {path}"));
                import.rule(*line, format!("deny {action} {path}"));
            }
        }
    }

    fn write_grant(&self, grant: &Grant, withheld: &[&Denial], import: &mut Import) {
        let Grant { line, actions, path } = grant;
        let against =
            || withheld.iter().filter(|denial| !denial.spared.contains(path)).map(|denial| &denial.path);
        if let Some(denied) = against().find(|denied| denied.covers(path)) {
            return import.not_carried(*line, format!("{path}, since {denied} is denied"));
        }
        let own = Vec::from_iter(self.own_paths().filter(|own| path.reaches(own)));
        let is_other =
            |other: &PolicyPath| path.reaches(other) && !own.contains(other) && !other.covers(path);
        let others = Vec::from_iter(LOGINS.map(PolicyPath::new).into_iter().filter(is_other));
        for other in &others {
            import.not_carried(
                *line,
                format!("access to {other}, which has another agent's login and conversations"),
            );
        }
        for own in &own {
            import.not_carried(*line, format!("access to {own}: `{}` gives the sandbox its own, without your login and other conversations", self.module));
        }
        if own.iter().any(|own| own.covers(path)) {
            return;
        }
        import.rule(
            *line,
            format!("allow {} {path}{}", actions.words(), except(against().chain(&own).chain(&others))),
        );
    }

    /// Opens every port of a host, or the one that it names.
    pub fn allow_host(&self, line: usize, host: &str, import: &mut Import) {
        if !is_host(host) {
            import.not_carried(line, "an allowed entry that is not a host");
        } else if ["localhost", "127.0.0.1", "::1", "[::1]"].contains(&host) {
            import.not_carried(line, format!("{host} is the sandbox's own; for each port of the host's, add: allow connect \"localhost:PORT\""));
        } else {
            import.rule(line, format!("allow connect \"{}\"", globs::host_and_ports(host)));
        }
    }

    /// Returns the provider's hosts that a pattern for a host matches.
    pub fn hosts_matching(&self, host: &str) -> Vec<&'static str> {
        let name = host.split(':').next().unwrap_or(host).trim_end_matches('.').to_ascii_lowercase();
        self.hosts.iter().copied().filter(|own| super::paths::matches(&name, own)).collect()
    }

    /// Closes a host, unless it is the provider's.
    pub fn deny_host(&self, line: usize, host: &str, import: &mut Import) {
        if !is_host(host) {
            return import.permits_more(line, "a denied entry that is not a host denies nothing");
        }
        let own = self.hosts_matching(host);
        if !own.is_empty() {
            import.permits_more(
                line,
                format!("the deny of {host} spares {}, which {} itself needs", own.join(" and "), self.name),
            );
        }
        if own.is_empty() || host.contains('*') {
            let spared = comma_list(" except ", own.iter().map(|own| format!("\"{own}\"")));
            import.rule(line, format!("deny connect \"{}\"{spared}", globs::host(host)));
        }
    }
}

/// Whether `text` has the shape of a host or a block. A URL does not, and is never shown, since it may hold a
/// credential.
pub fn is_host(text: &str) -> bool {
    text.parse::<ipnet::IpNet>().is_ok() || !text.contains(['/', '@', '=', ' '])
}
