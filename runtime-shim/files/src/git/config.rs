//! Parses git's configuration format, and follows its includes.
//!
//! The parser stops at the first line that it does not understand, and says so. The condition of an
//! `includeIf` is not evaluated: the file is always read.

use std::path::{Path, PathBuf};

use super::{Remote, SHA1_BYTES, SHA256_BYTES, read_small};
use crate::io_faults::IoFault;

/// This is git's own limit on nested includes.
const MAX_INCLUDE_DEPTH: usize = 10;
const MAX_FILES: usize = 256;

/// One setting in a configuration file.
#[derive(Clone, Debug, PartialEq)]
pub struct ConfigEntry {
    /// The name as `section.key`, in lower case and without the subsection.
    pub key: String,
    pub subsection: Option<String>,
    pub value: String,
}

/// Returns the entries of `text`, and whether every line was understood.
pub fn parse(text: &str) -> (Vec<ConfigEntry>, bool) {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut rest = text.as_str();
    let mut section = String::new();
    let mut entries = Vec::new();
    let mut subsection = None;
    let is_name = |c: char| c.is_ascii_alphanumeric() || c == '-';
    loop {
        rest = rest.trim_start_matches([' ', '\t', '\n']);
        let next = match rest.chars().next() {
            None => return (entries, true),
            Some('#' | ';') => Some(rest.split_once('\n').map_or("", |(_, after)| after)),
            Some('[') => rest.get(1..).and_then(|inside| {
                let (name, after) = inside.split_at(inside.find(|c| !is_name(c))?);
                section = name.to_ascii_lowercase();
                let (found, after) = parse_subsection(after)?;
                subsection = found;
                Some(after)
            }),
            Some(c) if c.is_ascii_alphabetic() => {
                let (key, after) = rest.split_at(rest.find(|c| !is_name(c)).unwrap_or(rest.len()));
                let after = after.trim_start_matches([' ', '\t']);
                let found = match after.strip_prefix('=') {
                    Some(text) => value(text),
                    None => (after.is_empty() || after.starts_with('\n')).then(|| ("true".to_owned(), after)),
                };
                found.map(|(value, after)| {
                    let key = format!("{section}.{}", key.to_ascii_lowercase());
                    entries.push(ConfigEntry { key, subsection: subsection.clone(), value });
                    after
                })
            }
            Some(_) => None,
        };
        match next {
            Some(next) => rest = next,
            None => return (entries, false),
        }
    }
}

/// Parses the rest of a header after the section's name. Returns its subsection, and the text that follows
/// it.
fn parse_subsection(text: &str) -> Option<(Option<String>, &str)> {
    if let Some(rest) = text.strip_prefix(']') {
        return Some((None, rest));
    }
    if let Some(dotted) = text.strip_prefix('.') {
        let (name, rest) = dotted.split_once(']')?;
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
        return is_plain.then(|| (Some(name.to_ascii_lowercase()), rest));
    }
    let mut chars = text.trim_start_matches([' ', '\t']).strip_prefix('"')?.chars();
    let mut name = String::new();
    loop {
        match chars.next()? {
            '\n' => return None,
            '"' => return Some((Some(name), chars.as_str().strip_prefix(']')?)),
            '\\' => name.push(chars.next().filter(|escaped| *escaped != '\n')?),
            c => name.push(c),
        }
    }
}

/// Parses a value, and returns it with the text after its line. This must agree exactly with git, since a
/// value that seems unchanged is not judged.
fn value(text: &str) -> Option<(String, &str)> {
    let mut chars = text.chars();
    let mut value = String::new();
    let mut quoted = false;
    let mut comment = false;
    // Blanks outside quotes are kept only if they lie between two other characters.
    let mut blanks = String::new();
    loop {
        let next = match chars.next() {
            None | Some('\n') => return (!quoted).then_some((value, chars.as_str())),
            Some(_) if comment => continue,
            Some(blank @ (' ' | '\t' | '\r')) if !quoted => {
                if !value.is_empty() {
                    blanks.push(blank);
                }
                continue;
            }
            Some('#' | ';') if !quoted => {
                comment = true;
                continue;
            }
            Some('"') => {
                quoted = !quoted;
                None
            }
            Some('\\') => match chars.next()? {
                '\n' => None,
                'n' => Some('\n'),
                't' => Some('\t'),
                'b' => Some('\u{8}'),
                escaped @ ('\\' | '"') => Some(escaped),
                _ => return None,
            },
            other => other,
        };
        value.extend(blanks.drain(..).chain(next));
    }
}

/// The entries of several files, in the order that git reads them.
#[derive(Clone, Default)]
pub struct Config {
    entries: Vec<ConfigEntry>,
    /// Every file that was included, on any condition, whether or not it exists.
    pub included: Vec<PathBuf>,
}

impl Config {
    /// Appends the entries of the file at `path`, and of those that it includes. A missing file has none.
    pub fn read(&mut self, path: &Path, home: &Path, depth: usize) -> Result<(), IoFault> {
        for entry in parse(&read_small(path)?.unwrap_or_default()).0 {
            if !matches!(entry.key.as_str(), "include.path" | "includeif.path") {
                self.entries.push(entry);
            } else if depth < MAX_INCLUDE_DEPTH && self.included.len() < MAX_FILES {
                let included = path_value(&entry.value, path.parent().unwrap_or(path), home);
                self.included.push(included.clone());
                self.read(&included, home, depth + 1)?;
            }
        }
        Ok(())
    }

    /// Reads one file and ignores its includes, as git does to learn a repository's format.
    pub fn read_without_includes(&mut self, path: &Path) -> Result<(), IoFault> {
        self.read(path, "/".as_ref(), MAX_INCLUDE_DEPTH)
    }

    /// Returns the length of an object ID in this repository.
    pub fn hash_bytes(&self) -> usize {
        if self.values("extensions.objectformat").next_back() == Some("sha256") {
            SHA256_BYTES
        } else {
            SHA1_BYTES
        }
    }

    /// Returns each value of `key`, in any subsection. The last is the one in force.
    pub fn values(&self, key: &str) -> impl DoubleEndedIterator<Item = &str> {
        self.entries.iter().filter(move |entry| entry.key == key).map(|entry| entry.value.as_str())
    }

    pub fn remotes(&self) -> Vec<Remote> {
        let urls = self.entries.iter().filter(|entry| entry.key == "remote.url");
        urls.filter_map(|entry| Some(Remote { name: entry.subsection.clone()?, url: entry.value.clone() }))
            .collect()
    }
}

/// Expands a path in a configuration: `~/` stands for `home`, and a relative path counts from `base`.
pub fn path_value(value: &str, base: &Path, home: &Path) -> PathBuf {
    value.strip_prefix("~/").map_or_else(|| base.join(value), |rest| home.join(rest))
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn reads_every_spelling_of_an_entry() {
        let text = "\u{feff}# note\r\n[Core] hooksPath = \"a b\" ; why\r\n[includeIf \"gitdir:]\\\"\"]\n\tpath=x\\\ny\n[a.b]\nflag";
        let (entries, is_understood) = parse(text);
        let found = entries.iter().map(|entry| (&*entry.key, entry.subsection.as_deref(), &*entry.value));
        let expected = [
            ("core.hookspath", None, "a b"),
            ("includeif.path", Some("gitdir:]\""), "xy"),
            ("a.flag", Some("b"), "true"),
        ];
        assert_eq!((found.collect::<Vec<_>>(), is_understood), (expected.to_vec(), true));
    }

    #[test]
    fn a_comment_does_not_continue_onto_the_next_line() {
        let (entries, _) = parse("[core]\nbare = false # \\\nfsmonitor = run\n");
        assert_eq!((&*entries[1].key, &*entries[1].value), ("core.fsmonitor", "run"));
    }

    #[test]
    fn says_when_a_line_is_not_understood() {
        for text in ["[core\n", "[core]\nkey \"value\"", "[core]\nkey = \"open", "\0"] {
            assert!(!parse(text).1, "{text:?}");
        }
    }
}
