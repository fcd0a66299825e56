//! Imports what only Fence has: its rules on commands, and `extends`, which names a file, the user's own
//! settings or a template.
//!
//! Files are read and merged as Fence merges them. A template is built into Fence's program, so its rules
//! cannot be read, and only its workspace is carried.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use aee_lang::{CommandPattern, Glob};

use super::document::{self, Merge, Node, Syntax};
use super::{Import, Result, commands, malformed};

/// Fence refuses a longer chain.
const MAX_BASES: usize = 10;
/// These switches have three states in Fence, and the extending file's wins if it is set.
const MERGE: Merge = Merge::Accumulate { except: &["useDefaults", "allowLocalOutbound", "wslInterop"] };
/// These templates are for coding agents, and make the workspace writable.
const CODING_TEMPLATES: [&str; 3] = ["code", "code-strict", "code-relaxed"];
/// They keep files with these names from being written.
const KEY_FILES: [&str; 6] = [".env", ".env.*", "*.key", "*.pem", "*.p12", "*.pfx"];

/// Returns the settings of `file`, merged with those of each file that it extends. The result's `extends` is
/// the last one of the chain.
pub fn with_bases(own: Rc<Node>, file: &Path, import: &mut Import) -> Result<Rc<Node>> {
    let mut merged = own;
    let mut extending = file.to_owned();
    let mut last = merged.get("extends")?.map(named).transpose()?;
    for count in 0.. {
        let Some((line, name)) = last else { break };
        let Some(path) = base_file(&name, &extending) else { break };
        if count == MAX_BASES {
            return malformed(
                line,
                format!("`extends` goes in a circle, or through more than {MAX_BASES} files"),
            );
        }
        let base = import.files.read(&path, Syntax::Json, line)?;
        last = base.get("extends")?.map(named).transpose()?;
        let over = if last.is_some() { merged.without("extends")? } else { merged };
        merged = document::merge(&base, &over, MERGE)?;
        merged.dismiss("extends")?;
        extending = path;
    }
    Ok(merged)
}

fn named(extends: &Node) -> Result<(usize, String)> {
    Ok((extends.line, extends.text()?.to_owned()))
}

fn is_path(name: &str) -> bool {
    name.contains(['/', '\\']) || name.starts_with('.')
}

/// Returns the file that `name` stands for. A template has none, and nor has `@base` if the user has no
/// settings, for which Fence takes its empty defaults.
fn base_file(name: &str, extending: &Path) -> Option<PathBuf> {
    if name != "@base" {
        return is_path(name).then(|| extending.with_file_name("").join(name));
    }
    let home = std::env::home_dir()?;
    let settings = std::env::var_os("XDG_CONFIG_HOME").filter(|set| !set.is_empty());
    let settings = settings.map_or_else(|| home.join(".config"), PathBuf::from);
    [settings.join("fence/fence"), home.join("Library/Application Support/fence/fence"), home.join(".fence")]
        .into_iter()
        .flat_map(|stem| ["jsonc", "json"].map(|ending| stem.with_added_extension(ending)))
        .find(|path| path.exists())
}

/// A template at the end of a chain of `extends`.
pub struct Template<'a> {
    line: usize,
    name: &'a str,
}

impl<'a> Template<'a> {
    /// Returns the template that the result of [`with_bases`] extends, if there is one.
    pub fn of(top: &'a Node) -> Result<Option<Self>> {
        let Some(extends) = top.get("extends")? else { return Ok(None) };
        let name = extends.text()?;
        Ok((!["", "@base"].contains(&name) && !is_path(name)).then_some(Self { line: extends.line, name }))
    }

    /// Grants the workspace, and records that the rest is lost.
    pub fn write(&self, import: &mut Import) {
        let Self { line, name } = *self;
        import.section(&format!(
            "For the template {name}. Import what `fence config show` prints to get all of it."
        ));
        let kept = if CODING_TEMPLATES.contains(&name) {
            import.rule(line, "allow write, exec \".\"".to_owned());
            import.draft.list("deny write", KEY_FILES.map(|name| format!("\"./**/{name}\"")));
            "only the writable workspace is carried, and none of its hosts or other paths"
        } else {
            import.rule(line, "allow exec \".\"".to_owned());
            import.draft.offer("allow write, exec \".\"".to_owned(), "if the template allows it");
            "none of its hosts or paths is carried, and the workspace is read-only unless `allowWrite` names it"
        };
        import.not_carried(line, format!("the template {name} is built into Fence, so {kept}; to get them, import the output of: fence config show"));
        import.permits_more(
            line,
            format!("the template {name} may deny commands, and hosts or paths that this policy allows"),
        );
    }
}

/// Imports the key `command`. There an entry of `allow` beats one of `deny`, and a word that ends in `=` stands
/// for any value after it.
pub fn read_commands(settings: &Node, import: &mut Import) -> Result<()> {
    let glob = |word: &str| match word.ends_with('=') {
        true => Glob(vec![word.to_owned(), String::new()]),
        false => commands::literal(word),
    };
    let target = |command| commands::split(command).and_then(|words| commands::target(&words, glob));
    let mut allowed = Vec::new();
    for (line, command) in settings.texts("allow")? {
        match target(command) {
            Ok(target) => allowed.push(target),
            Err(why) => import
                .not_carried(line, format!("the exception for {}, since {why}", commands::describe(command))),
        }
    }
    import.draft.paragraph();
    for (line, command) in settings.texts("deny")? {
        let what = commands::describe(command);
        let denied = match target(command) {
            Ok(denied) => denied,
            Err(why) => {
                import.permits_more(line, format!("{what} is not blocked, since {why}"));
                continue;
            }
        };
        // An exception that starts with other words lifts nothing in Fence.
        let overlaps = |other: &&CommandPattern| {
            other.program == denied.program && other.words.iter().zip(&denied.words).all(|(a, b)| a == b)
        };
        let except = Vec::from_iter(allowed.iter().filter(overlaps));
        if except.iter().all(|other| other.words.len() > denied.words.len()) {
            import.command_rule(line, "deny", &denied, &except);
            if !except.is_empty() {
                import.permits_more(
                    line,
                    format!(
                        "an exception to {what} holds wherever its words stand in order among the arguments"
                    ),
                );
            }
        }
        if denied.words.iter().rev().skip(1).any(|word| word.literal().is_none()) {
            import.permits_more(line, format!("{what} is blocked only with its words in this order"));
        }
    }
    if settings.flag("useDefaults")? != Some(false) {
        import.permits_more(settings.line, "Fence's own list of commands is not blocked, though `std.base` denies the system calls behind most");
    }
    for key in ["acceptSharedBinaryCannotRuntimeDeny", "runtimeExecPolicy"] {
        settings.dismiss(key)?;
    }
    Ok(())
}
