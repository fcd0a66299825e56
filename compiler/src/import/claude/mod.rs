//! Imports Claude Code's `settings.json`: its `sandbox` key here, and its permission rules in `permissions`.
//!
//! The result confines Claude Code as a whole, under `std.claude`. No value of `env` and no allowed command
//! is copied to the policy or to a note, since either may hold a credential.

mod permissions;

use std::path::{Path, PathBuf};

use super::agent::{Actions, Agent, Denial, Grant, limit_paths};
use super::document::Node;
use super::paths::{self, Anchor, PolicyPath};
use super::{Import, Result, globs, malformed, srt};

const CLAUDE: Agent = Agent {
    name: "Claude Code",
    module: "std.claude",
    own_paths: &["~/.claude", "~/.claude.json"],
    settings: "~/.claude/settings.json",
    hosts: &["api.anthropic.com", "platform.claude.com"],
};
const UNSANDBOXED: &str = r#"claude --settings '{"sandbox": {"enabled": false}}'"#;
/// These keys of `sandbox` say when it applies or how it is built, and aee's always applies.
const NEEDLESS_KEYS: [&str; 8] = [
    "autoAllowBashIfSandboxed",
    "failIfUnavailable",
    "enabledPlatforms",
    "ignoreViolations",
    "ripgrep",
    "bwrapPath",
    "socatPath",
    "allowManagedExcludedCommandsOnly",
];
/// These keys of `sandbox` loosen it.
const LOOSENING_KEYS: [&str; 3] =
    ["enableWeakerNestedSandbox", "enableWeakerNetworkIsolation", "allowAppleEvents"];
/// What these hold in an additional directory would be run or obeyed outside the sandbox.
const PROTECTED: [&str; 4] = [".git/hooks", ".git/config", ".claude", ".mcp.json"];

/// The rules on files that have been found, and what their paths start from.
struct Settings {
    project: Anchor,
    /// The project for a project's settings, and `~/.claude` for the user's.
    source: Anchor,
    /// Whether these are the user's own settings.
    is_users: bool,
    /// Whether the file's place does not show whose settings it holds.
    is_source_guessed: bool,
    is_sandboxed: bool,
    grants: Vec<Grant>,
    denials: Vec<Denial>,
}

pub fn read(top: &Node, file: &Path, import: &mut Import) -> Result<()> {
    if top.has_any(&["network", "filesystem"]) && !top.has_any(&["sandbox", "permissions"]) {
        return malformed(top.line, "these look like the settings of srt or Fence; give --from srt");
    }
    let sandbox = top.get("sandbox")?;
    let is_sandboxed = sandbox.map_or(Ok(None), |sandbox| sandbox.flag("enabled"))? == Some(true);
    let mut settings = Settings::new(file, is_sandboxed);
    // The module turns the sandbox off in the user's settings, and a project's settings beat those.
    if is_sandboxed && !settings.is_users {
        CLAUDE.start(top.line, UNSANDBOXED, import);
        import.not_carried(
            top.line,
            format!("Claude Code's own sandbox cannot start inside this one, so run: {UNSANDBOXED}"),
        );
    } else {
        CLAUDE.start(top.line, "claude", import);
    }
    import.permits_more(
        top.line,
        "any command that no rule names may run and change the project; only Claude Code's own prompts ask first",
    );
    import.not_carried(
        top.line,
        "what you approve at Claude Code's prompt reaches only the files and hosts that the policy grants",
    );

    import.draft.paragraph();
    if let Some(sandbox) = sandbox {
        settings.read_sandbox(sandbox, import)?;
    }
    if let Some(permissions) = top.get("permissions")? {
        settings.read_directories(permissions, import)?;
        permissions::read(permissions, &mut settings, import)?;
    }
    let outside = |grant: &&Grant| grant.actions == Actions::Write && !grant.path.is_in_workspace();
    if let Some(grant) = settings.grants.iter().find(outside) {
        import.permits_more(grant.line, "in a writable directory outside the workspace, not all of the editors' and shells' settings are protected");
    }
    CLAUDE.write_files(&settings.grants, &settings.denials, import);

    if let Some(line) = top.dismiss("env")? {
        import.not_carried(line, "`env`: no value is copied; Claude Code sets them from its settings, and your own settings have their credentials withheld");
    }
    top.dismiss("$schema")?;
    CLAUDE.leave_other_settings(top, import)
}

impl Settings {
    fn new(file: &Path, is_sandboxed: bool) -> Self {
        let directory = paths::absolute(file).with_file_name("");
        let own = [
            std::env::home_dir().map(|home| home.join(".claude")),
            std::env::var_os("CLAUDE_CONFIG_DIR").map(PathBuf::from),
        ];
        let is_users = own.iter().flatten().any(|own| paths::absolute(own) == directory);
        let is_projects = !is_users && directory.ends_with(".claude");
        let project = Anchor::workspace(directory.parent().filter(|_| is_projects).unwrap_or(Path::new("")));
        Self {
            source: if is_users { Anchor::fixed(&directory) } else { project.clone() },
            project,
            is_users,
            is_source_guessed: !is_users && !is_projects,
            is_sandboxed,
            grants: Vec::new(),
            denials: Vec::new(),
        }
    }

    /// Translates a path that, unless it starts with `/` or `~`, starts from the settings' source.
    fn source_path(
        &mut self,
        line: usize,
        path: &str,
        denies: bool,
        import: &mut Import,
    ) -> Option<PolicyPath> {
        if !path.starts_with(['/', '~']) && std::mem::take(&mut self.is_source_guessed) {
            import.permits_more(line, "this file is in no .claude directory, so it is taken for a project's; in your own settings, a path such as this one starts from ~/.claude");
        }
        self.source.translate(line, path, denies, import)
    }

    fn read_sandbox(&mut self, sandbox: &Node, import: &mut Import) -> Result<()> {
        if let Some(files) = sandbox.get("filesystem")? {
            self.read_files(files, import)?;
        }
        if let Some(network) = sandbox.get("network")? {
            read_network(network, import)?;
        }
        if let Some(credentials) = sandbox.get("credentials")? {
            for (line, written) in srt::read_credentials(credentials, import)? {
                if let Some(path) = self.source_path(line, written, true, import) {
                    self.deny(line, true, path, Vec::new())?;
                }
            }
        }
        for key in ["excludedCommands", "allowUnsandboxedCommands"] {
            if let Some(line) = sandbox.dismiss(key)? {
                import.not_carried(
                    line,
                    format!("`{key}`: no command leaves this sandbox, so grant what those commands need"),
                );
            }
        }
        for key in NEEDLESS_KEYS {
            sandbox.dismiss(key)?;
        }
        import.dismiss_keys(sandbox, &LOOSENING_KEYS)
    }

    fn read_files(&mut self, files: &Node, import: &mut Import) -> Result<()> {
        let mut opened = Vec::new();
        for (key, actions) in
            [("allowRead", Actions::Exec), ("allowWrite", Actions::Write), ("allow", Actions::Write)]
        {
            for entry in files.list(key)? {
                let (line, written) = (entry.line, path_of(entry)?);
                let Some(path) = self.source_path(line, written, false, import) else { continue };
                if actions == Actions::Write && path.has_wildcard() && !path.is_in_workspace() {
                    import.permits_more(line, format!("{path} is writable, as it is on macOS; on Linux, Claude Code skips a wildcard there"));
                }
                // `allow` opens nothing that a deny covers.
                if key != "allow" {
                    opened.push(path.clone());
                }
                self.grant(line, actions, path)?;
            }
        }
        for key in ["denyRead", "denyWrite", "deny"] {
            for entry in files.list(key)? {
                let line = entry.line;
                let access = if entry.has_any(&["access"]) { entry.optional_text("access")? } else { None };
                let denies_reading = key != "denyWrite" && access != Some("write");
                for written in globs::alternatives(path_of(entry)?) {
                    let Some(path) = self.source_path(line, &written, true, import) else { continue };
                    // Of two rules on reading, the more specific wins.
                    let is_spared =
                        |other: &&PolicyPath| denies_reading && path.covers(other) && !other.covers(&path);
                    let spared = Vec::from_iter(opened.iter().filter(is_spared).cloned());
                    self.deny(line, denies_reading, path, spared)?;
                }
            }
        }
        if let Some(line) = files.dismiss("disabled")? {
            import.not_carried(line, "`disabled`: the rules on files hold all the same");
        }
        files.dismiss("allowManagedReadPathsOnly").map(drop)
    }

    /// Imports `additionalDirectories`, which commands and approved edits can write.
    fn read_directories(&mut self, permissions: &Node, import: &mut Import) -> Result<()> {
        for (line, written) in permissions.texts("additionalDirectories")? {
            let Some(path) = self.project.translate(line, &globs::literal(written), false, import) else {
                continue;
            };
            for name in PROTECTED.iter().filter(|_| !path.is_in_workspace()) {
                self.deny(line, false, path.join(name), Vec::new())?;
            }
            self.grant(line, Actions::Write, path)?;
        }
        Ok(())
    }

    fn grant(&mut self, line: usize, actions: Actions, path: PolicyPath) -> Result<()> {
        self.grants.push(Grant { line, actions, path });
        limit_paths(line, self.grants.len() + self.denials.len())
    }

    fn deny(
        &mut self,
        line: usize,
        denies_reading: bool,
        path: PolicyPath,
        spared: Vec<PolicyPath>,
    ) -> Result<()> {
        self.denials.push(Denial { line, denies_reading, path, spared });
        limit_paths(line, self.grants.len() + self.denials.len())
    }
}

/// Returns the path of an entry that is either one string or `{ "path": ... }`.
fn path_of(entry: &Node) -> Result<&str> {
    if entry.has_any(&["path"]) { entry.require("path")?.text() } else { entry.text() }
}

fn read_network(network: &Node, import: &mut Import) -> Result<()> {
    for (key, denies) in
        [("allowedDomains", false), ("allow", false), ("deniedDomains", true), ("deny", true)]
    {
        for entry in network.list(key)? {
            let line = entry.line;
            match (entry.text(), denies) {
                (Ok(host), false) => CLAUDE.allow_host(line, host, import),
                (Ok(host), true) => CLAUDE.deny_host(line, host, import),
                (Err(error), _) if key.ends_with("Domains") => return Err(error),
                (Err(_), _) => {
                    entry.dismiss_rest()?;
                    let note = if denies { Import::permits_more } else { Import::not_carried };
                    note(
                        import,
                        line,
                        format!("a rule on requests in `{key}` is left out; write it as an `http` rule"),
                    );
                }
            }
        }
    }
    // A policy is the only list of hosts, and one that it lacks is refused.
    for key in ["allowManagedDomainsOnly", "strictAllowlist", "covers"] {
        network.dismiss(key)?;
    }
    import.dismiss_keys(network, &["allowLocalPorts"])?;
    srt::read_local_network(network, import)
}
