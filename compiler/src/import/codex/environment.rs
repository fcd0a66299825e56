//! Imports Codex's `[shell_environment_policy]`.
//!
//! A policy's variables are Codex's own too, and Codex filters them again for its commands. So an exclusion
//! is an exception to what is passed, and never a deny, which could take away Codex's `PATH` or login.

use std::collections::BTreeSet;

use crate::import::agent::MAX_PATHS;
use crate::import::document::Node;
use crate::import::{Import, Result, comma_list, globs, malformed, paths};

/// Codex leaves these out when `ignore_default_excludes` is false.
const DEFAULT_EXCLUDES: [&str; 3] = ["*KEY*", "*SECRET*", "*TOKEN*"];

pub fn read(policy: &Node, import: &mut Import) -> Result<()> {
    let line = policy.line;
    let (mut included, mut excluded) = (policy.texts("include_only")?, policy.texts("exclude")?);
    for (pattern, verdict) in policy.table("filters")? {
        match verdict.text()? {
            "include" => included.push((verdict.line, pattern)),
            "exclude" => excluded.push((verdict.line, pattern)),
            other => return malformed(verdict.line, format!("`{other}` is not include or exclude")),
        }
    }
    if included.len() + excluded.len() > MAX_PATHS {
        return malformed(line, format!("this has more than {MAX_PATHS} patterns"));
    }
    if policy.flag("ignore_default_excludes")? == Some(false) {
        excluded.extend(DEFAULT_EXCLUDES.map(|pattern| (line, pattern)));
    }
    let inherits_all = match policy.optional_text("inherit")? {
        None | Some("all") => true,
        Some("core" | "none") => false,
        Some(other) => {
            return malformed(policy.require("inherit")?.line, format!("`{other}` is not all, core or none"));
        }
    };
    if !inherits_all || !included.is_empty() || !excluded.is_empty() {
        import.permits_more(line, "the few variables that `std.codex` passes, such as PATH and EDITOR, are filtered only by Codex itself");
    }
    import.draft.paragraph();
    if inherits_all && included.is_empty() {
        import.not_carried(
            line,
            "inheriting every variable; pass each that a command needs with: allow env \"NAME\"",
        );
    }
    let excluded = BTreeSet::from_iter(excluded.iter().flat_map(|(_, pattern)| in_each_case(pattern)));
    for (line, pattern) in included.into_iter().filter(|_| inherits_all) {
        include(line, pattern, &excluded, import);
    }
    if let Some(line) = policy.dismiss("set")? {
        import.not_carried(line, "`set`: no value is copied; Codex sets them from its settings, and your own settings have their credentials withheld");
    }
    import.dismiss_keys(policy, &["experimental_use_profile"])
}

/// Returns a pattern as it is written, in capitals and in small letters, since Codex ignores case.
fn in_each_case(pattern: &str) -> [String; 3] {
    let text = globs::name(pattern).text;
    [text.to_ascii_uppercase(), text.to_ascii_lowercase(), text]
}

fn include(line: usize, pattern: &str, excluded: &BTreeSet<String>, import: &mut Import) {
    let translated = globs::name(pattern);
    if translated.is_wider || pattern.contains('=') {
        return import.not_carried(line, "a pattern for variables that is not a name with `*` in it");
    }
    let upper = translated.text.to_ascii_uppercase();
    if excluded.iter().any(|other| paths::matches(other, &upper)) {
        return;
    }
    let names = BTreeSet::from([&upper, &translated.text]);
    let mut rule = comma_list("allow env ", names.iter().map(|name| format!("\"{name}\"")));
    if upper.contains('*') && !excluded.is_empty() {
        rule += &comma_list(" except ", excluded.iter().map(|other| format!("\"{other}\"")));
        import.permits_more(line, format!("of {pattern}, an excluded variable whose name mixes capitals and small letters is filtered only by Codex itself"));
    }
    import.rule(line, rule);
}
