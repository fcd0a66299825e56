//! Imports Claude Code's permission rules, which have the form `Tool` or `Tool(specifier)`.
//!
//! Claude Code goes on checking these inside the sandbox. A rule that the policy cannot hold is recorded as
//! resting on that check alone.

use super::{CLAUDE, Settings};
use crate::import::agent::{Actions, MAX_PATHS, is_host};
use crate::import::document::Node;
use crate::import::paths::{self, PolicyPath};
use crate::import::{Import, Result, comma_list, commands, globs};
use aee_draft::is_valid;
use aee_lang::Glob;

/// Claude Code accepts a path for these tools, and never matches it.
const UNMATCHED_WRITERS: [&str; 3] = ["Write", "MultiEdit", "NotebookEdit"];
const UNMATCHED_READERS: [&str; 3] = ["Glob", "Grep", "LS"];
/// A path that starts with one slash and one of these was most likely meant to be absolute.
const ROOT_NAMES: [&str; 7] = ["Users", "etc", "home", "opt", "root", "usr", "var"];
/// These keys restrict how Claude Code asks.
const PROMPT_KEYS: [&str; 4] = [
    "disableBypassPermissionsMode",
    "disableAutoMode",
    "blockReadsOutsideWorkingDirectories",
    "blockFileToolReadsOutsideWorkingDirectories",
];

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Allow,
    Ask,
    Deny,
}

impl Effect {
    /// Returns the name of its list, which is also its statement's first word.
    fn word(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Ask => "ask",
            Self::Deny => "deny",
        }
    }
}

struct Rule<'a> {
    line: usize,
    effect: Effect,
    tool: &'a str,
    /// `None` stands for every use of the tool.
    specifier: Option<&'a str>,
}

pub fn read(permissions: &Node, settings: &mut Settings, import: &mut Import) -> Result<()> {
    let mut rules = Vec::new();
    for effect in [Effect::Allow, Effect::Ask, Effect::Deny] {
        for (line, text) in permissions.texts(effect.word())? {
            match Rule::parse(line, effect, text) {
                Some(rule) => rules.push(rule),
                None => unheld(line, effect, "an entry that is not `Tool` or `Tool(specifier)`", import),
            }
        }
    }
    let is_restricted = |tool, effect| {
        rules.iter().any(|rule| rule.tool == tool && rule.effect == effect && rule.specifier.is_none())
    };
    let can_fetch = !is_restricted("WebFetch", Effect::Deny);
    let can_search = !is_restricted("WebSearch", Effect::Deny) && !is_restricted("WebSearch", Effect::Ask);
    let mut carvable = Vec::new();
    for rule in &rules {
        match rule.tool {
            "Read" | "Edit" => rule.read_paths(rule.tool == "Read", &mut carvable, settings, import)?,
            tool if UNMATCHED_WRITERS.contains(&tool) || UNMATCHED_READERS.contains(&tool) => {
                rule.read_unmatched_path(settings, import)?;
            }
            "WebFetch" => rule.read_fetch(can_fetch, settings.is_sandboxed, import),
            "WebSearch" if rule.effect == Effect::Allow && can_search => {
                import.rule(
                    rule.line,
                    "allow http POST \"https://api.anthropic.com/v1/messages\" with claude".to_owned(),
                );
                import.permits_more(
                    rule.line,
                    "`WebSearch` lets any program inside have the provider fetch any URL",
                );
            }
            // The module refuses a search unless a rule allows it.
            "WebSearch" if rule.effect == Effect::Deny => {}
            "WebSearch" => import.not_carried(
                rule.line,
                "`WebSearch` cannot be asked about apart from the model's other requests, so it is refused",
            ),
            "Bash" if let Some(command) = rule.specifier.filter(|_| rule.effect != Effect::Allow) => {
                rule.read_command(command, import)
            }
            "Bash" | "PowerShell" if rule.effect != Effect::Allow => unheld(
                rule.line,
                rule.effect,
                &rule.specifier.map_or("commands".to_owned(), commands::describe),
                import,
            ),
            tool if tool.starts_with("mcp__") => rule.read_mcp(import),
            // An allow only spares a prompt, and the policy lets these tools work.
            _ if rule.effect == Effect::Allow => {}
            tool => unheld(rule.line, rule.effect, &format!("the tool `{tool}`"), import),
        }
    }
    write_summaries(&rules, import);
    if let Some(mode) = permissions.get("defaultMode")?
        && ["plan", "dontAsk"].contains(&mode.text()?)
    {
        import.permits_more(
            mode.line,
            format!("the mode `{}` is kept only by Claude Code itself", mode.text()?),
        );
    }
    for key in PROMPT_KEYS {
        if let Some(line) = permissions.dismiss(key)? {
            import.permits_more(line, format!("`{key}` is kept only by Claude Code itself"));
        }
    }
    Ok(())
}

/// Records once what is true of all the rules of one kind.
fn write_summaries(rules: &[Rule<'_>], import: &mut Import) {
    let first = |test: fn(&Rule<'_>) -> bool| rules.iter().find(|rule| test(rule)).map(|rule| rule.line);
    if let Some(line) = first(|rule| rule.tool == "Bash" && rule.effect == Effect::Allow) {
        import.not_carried(line, "the allowed commands: rules judge files and requests, so a command that needs a host or a file outside the project needs a rule for it");
    }
    if let Some(line) = first(|rule| {
        ["Read", "Edit"].contains(&rule.tool) && rule.effect == Effect::Deny && rule.specifier.is_some()
    }) {
        import.not_carried(line, "a path that is denied to `Read` or `Edit` is denied to every program, so lift any that a build needs");
    }
    if let Some(line) = first(|rule| rule.tool.starts_with("mcp__")) {
        import.not_carried(
            line,
            "an MCP server at a URL is closed until its rules have that URL in place of its name",
        );
        import.permits_more(line, "rules on an MCP server's name hold only under `aee-shim mcp`; one that Claude Code starts inside is not filtered");
    }
}

/// Records a rule that the policy does not hold.
fn unheld(line: usize, effect: Effect, what: &str, import: &mut Import) {
    match effect {
        Effect::Allow => import.not_carried(line, what),
        Effect::Ask => import.permits_more(
            line,
            format!("the policy does not ask about {what}; only Claude Code itself does"),
        ),
        Effect::Deny => import
            .permits_more(line, format!("the policy does not block {what}; only Claude Code itself does")),
    }
}

impl<'a> Rule<'a> {
    fn parse(line: usize, effect: Effect, text: &'a str) -> Option<Self> {
        let (tool, specifier) = match text.trim().split_once('(') {
            Some((tool, rest)) => (tool, Some(rest.strip_suffix(')')?)),
            None => (text.trim(), None),
        };
        let is_name =
            !tool.is_empty() && tool.chars().all(|c| c.is_ascii_alphanumeric() || "_-.*".contains(c));
        is_name.then(|| Self {
            line,
            effect,
            tool,
            specifier: specifier.filter(|text| !["", "*"].contains(text)),
        })
    }

    /// Imports a `Bash` rule that denies or asks. A final `:*` is the older spelling of ` *`.
    fn read_command(&self, command: &str, import: &mut Import) {
        let glob = |word: &str| Glob(word.split('*').map(str::to_owned).collect());
        let words = commands::split(command.strip_suffix(":*").unwrap_or(command));
        let what = commands::describe(command);
        match words.and_then(|words| Ok((commands::target(&words, glob)?, words))) {
            Ok((target, words)) => {
                import.command_rule(self.line, self.effect.word(), &target, &[]);
                if words.iter().any(|word| word.trim_matches('*').contains('*')) {
                    import.permits_more(
                        self.line,
                        format!("in {what}, a `*` inside a word stays within one argument"),
                    );
                }
            }
            Err(why) => unheld(self.line, self.effect, &format!("{what}, since {why}"), import),
        }
    }

    /// Translates a pattern in gitignore's syntax, under Claude Code's anchors.
    fn path(
        &self,
        pattern: &str,
        denies: bool,
        settings: &mut Settings,
        import: &mut Import,
    ) -> Option<PolicyPath> {
        if pattern.starts_with("//") || is_from_home(pattern) {
            return settings.project.translate(self.line, pattern, denies, import);
        }
        if pattern.starts_with('/') {
            if pattern.split('/').nth(1).is_some_and(|name| ROOT_NAMES.contains(&name)) {
                import.not_carried(self.line, format!("{pattern} does not start from the root, in Claude Code or here; for that, write /{pattern}"));
            }
            return settings.source_path(self.line, &format!(".{pattern}"), denies, import);
        }
        // One name matches at any depth, even after `./`. So does one directory, except in an allow.
        let relative = pattern.strip_prefix("./").unwrap_or(pattern).trim_end_matches('/');
        let name = relative.strip_suffix("/**").filter(|_| denies).unwrap_or(relative);
        let floats = !name.contains(['/', ':']) && !["", ".", "..", "**"].contains(&name);
        let pattern = if floats { format!("**/{name}") } else { pattern.to_owned() };
        settings.project.translate(self.line, &pattern, denies, import)
    }

    /// Imports a `Read` or `Edit` rule. `carvable` has the places in `settings.denials` of the denies so far
    /// that a later `!` can make an exception to.
    fn read_paths(
        &self,
        reads: bool,
        carvable: &mut Vec<usize>,
        settings: &mut Settings,
        import: &mut Import,
    ) -> Result<()> {
        let Self { line, effect, tool, .. } = *self;
        let Some(pattern) = self.specifier else {
            let place =
                if effect == Effect::Allow { " outside the paths that the policy grants" } else { "" };
            unheld(line, effect, &format!("`{tool}`{place}"), import);
            return Ok(());
        };
        if let Some(negated) = pattern.strip_prefix('!') {
            if effect == Effect::Deny {
                self.carve(negated, reads, carvable, settings, import);
            }
            return Ok(());
        }
        match effect {
            Effect::Allow => {
                if let Some(path) = self.path(pattern, false, settings, import) {
                    settings.grant(line, if reads { Actions::Read } else { Actions::Write }, path)?;
                }
            }
            Effect::Ask => {
                if let Some(path) = self.path(pattern, true, settings, import) {
                    let action = if reads { "read" } else { "write" };
                    import.draft.offer(
                        format!("deny {action} {path}"),
                        "the source asks first, which no rule on files can",
                    );
                    import.permits_more(line, format!("no rule asks about a file, so where the policy grants {path}, only Claude Code itself asks before it uses `{tool}`"));
                }
            }
            Effect::Deny => {
                for pattern in globs::alternatives(pattern) {
                    let Some(path) = self.path(&pattern, true, settings, import) else { continue };
                    let is_directory = pattern.ends_with("/**") || pattern.ends_with('/');
                    if !is_directory && !pattern.starts_with('/') && !is_from_home(&pattern) {
                        carvable.push(settings.denials.len());
                    }
                    settings.deny(line, reads, path, Vec::new())?;
                }
            }
        }
        Ok(())
    }

    /// Makes an exception to the earlier denies that match the same name. As in gitignore, nothing is opened
    /// inside a directory that is denied.
    fn carve(
        &self,
        pattern: &str,
        reads: bool,
        carvable: &[usize],
        settings: &mut Settings,
        import: &mut Import,
    ) {
        let mut is_used = false;
        if let Some(path) = self.path(pattern, false, settings, import).filter(PolicyPath::is_in_workspace) {
            for at in carvable {
                if let Some(denial) = settings.denials.get_mut(*at)
                    && denial.denies_reading == reads
                    && denial.spared.len() < MAX_PATHS
                    && paths::matches(denial.path.last_name(), path.last_name())
                {
                    denial.spared.push(path.clone());
                    is_used = true;
                }
            }
        }
        if !is_used {
            import.not_carried(self.line, format!("!{pattern} makes no exception here"));
        }
    }

    /// Imports a rule on a file tool other than `Read` and `Edit`. A deny is carried as it was meant.
    fn read_unmatched_path(&self, settings: &mut Settings, import: &mut Import) -> Result<()> {
        let reads = UNMATCHED_READERS.contains(&self.tool);
        let tool = self.tool;
        match (self.specifier, self.effect) {
            (None, Effect::Allow) => {}
            (None, _) => unheld(self.line, self.effect, &format!("the tool `{tool}`"), import),
            (Some(_), Effect::Deny) => {
                import.not_carried(
                    self.line,
                    format!("Claude Code never matches a path for `{tool}`, and here this deny holds"),
                );
                self.read_paths(reads, &mut Vec::new(), settings, import)?;
            }
            (Some(_), _) => import.not_carried(
                self.line,
                format!("a path for `{tool}`, which Claude Code never matches either"),
            ),
        }
        Ok(())
    }

    /// Imports a `WebFetch` rule. In Claude Code's sandbox, one with a domain binds commands too.
    fn read_fetch(&self, can_fetch: bool, is_sandboxed: bool, import: &mut Import) {
        let Self { line, effect, .. } = *self;
        let domain = self.specifier.map(|text| text.strip_prefix("domain:").filter(|host| is_host(host)));
        let host = match (domain, effect) {
            (Some(None), _) => {
                return unheld(line, effect, "a `WebFetch` rule that is not `domain:HOST`", import);
            }
            (None, Effect::Deny) => {
                return unheld(line, effect, "`WebFetch` on the hosts that it opens", import);
            }
            (Some(Some(host)), Effect::Deny) => return CLAUDE.deny_host(line, host, import),
            (Some(Some(host)), Effect::Allow) if is_sandboxed => {
                return CLAUDE.allow_host(line, host, import);
            }
            (Some(Some(host)), _) => host,
            (None, _) => "*",
        };
        // Asking about the provider's hosts would hold up Claude Code's own requests.
        let own = if effect == Effect::Ask { CLAUDE.hosts_matching(host) } else { Vec::new() };
        let spared = comma_list(" except ", own.iter().map(|own| format!("\"https://{own}/**\"")));
        let statement = format!("{} http GET \"https://{}/**\"{spared}", effect.word(), globs::host(host));
        if !can_fetch {
            import.not_carried(line, format!("fetching from {host}, since `WebFetch` is denied"));
        } else if !is_valid(&statement) || (!own.is_empty() && !host.contains('*')) {
            unheld(line, effect, &format!("fetching from {host}"), import);
        } else {
            import.rule(line, statement);
            if !own.is_empty() {
                unheld(line, effect, &format!("fetching from {}", own.join(" and ")), import);
            }
            if effect == Effect::Allow {
                import.permits_more(line, "any program inside can fetch what `WebFetch` may");
            }
        }
    }

    /// Imports `mcp__SERVER` or `mcp__SERVER__TOOL`.
    fn read_mcp(&self, import: &mut Import) {
        let named = self.tool.trim_start_matches("mcp__");
        let whole = named.strip_suffix("__*").map(|server| (server, "*"));
        let (server, tool) = whole.or(named.split_once("__")).unwrap_or((named, "*"));
        let statement =
            format!("{} mcp \"{server}\" tool \"{}\"", self.effect.word(), globs::name(tool).text);
        if self.specifier.is_none() && is_valid(&statement) {
            import.rule(self.line, statement);
        } else {
            unheld(self.line, self.effect, &format!("`{}`", self.tool), import);
        }
    }
}

fn is_from_home(pattern: &str) -> bool {
    ["~", "$HOME", "${HOME}"].contains(&pattern.split('/').next().unwrap_or_default())
}
