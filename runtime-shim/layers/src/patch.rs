//! Writes a name's changes as a patch in git's format, which `git apply` and `patch -p1` take.

use std::fs::Metadata;
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use crate::changes::Change;
use crate::compare::ChangeList;

const CONTEXT_LINES: usize = 3;
/// A larger file counts as binary.
const MAX_TEXT_BYTES: u64 = 16 << 20;
/// After this long on one file, the search for the shortest difference gives way to a longer one.
const SEARCH_TIME: Duration = Duration::from_secs(1);
const OWNER_EXECUTES: u32 = 0o100;

pub struct Patch<'a> {
    pub text: Vec<u8>,
    /// The changes that it lacks since their files are binary. Even a mention of one would make git refuse it all.
    pub not_text: Vec<&'a Change>,
}

/// A file before or after its change.
struct Side {
    /// The mode as git writes it.
    mode: &'static str,
    /// The content, or a link's target. It is `None` for what is not text.
    text: Option<Vec<u8>>,
}

impl Change {
    /// Whether a patch has this change. It has none in a git directory, and none that `apply` would refuse.
    fn is_in_patch(&self) -> bool {
        self.repository.is_none() && self.refusal.is_none()
    }
}

impl ChangeList {
    /// With `needs_utf8`, a file in another encoding counts as binary.
    pub fn patch(&self, needs_utf8: bool) -> io::Result<Patch<'_>> {
        let mut patch = Patch { text: Vec::new(), not_text: Vec::new() };
        for change in self.changes.iter().filter(|change| change.is_in_patch()) {
            let old = Side::read(&change.on_host, change.old.as_ref())?;
            let new = Side::read(&self.locked.stack.workspace.join(&change.path), change.new.as_ref())?;
            let is_text = |side: &Side| {
                side.text.as_deref().is_some_and(|text| !needs_utf8 || str::from_utf8(text).is_ok())
            };
            let is_link = |found: &Option<Metadata>| found.as_ref().is_some_and(Metadata::is_symlink);
            if !old.iter().chain(&new).all(is_text) {
                patch.not_text.push(change);
            } else if is_link(&change.old) == is_link(&change.new) {
                write_file(&mut patch.text, &change.path, old.as_ref(), new.as_ref())?;
            } else {
                write_file(&mut patch.text, &change.path, old.as_ref(), None)?;
                write_file(&mut patch.text, &change.path, None, new.as_ref())?;
            }
        }
        Ok(patch)
    }
}

impl Side {
    /// Returns `None` for a directory, of which a patch says nothing.
    fn read(path: &Path, found: Option<&Metadata>) -> io::Result<Option<Self>> {
        Ok(match found {
            Some(found) if found.is_symlink() => {
                Some(Self { mode: "120000", text: Some(path.read_link()?.into_os_string().into_vec()) })
            }
            Some(found) if found.is_file() => {
                let bytes = (found.len() <= MAX_TEXT_BYTES).then(|| std::fs::read(path)).transpose()?;
                let mode = if found.mode() & OWNER_EXECUTES == 0 { "100644" } else { "100755" };
                Some(Self { mode, text: bytes.filter(|bytes| !bytes.contains(&0)) })
            }
            _ => None,
        })
    }
}

fn write_file(out: &mut dyn Write, path: &Path, old: Option<&Side>, new: Option<&Side>) -> io::Result<()> {
    let modes = match (old, new) {
        (None, None) => return Ok(()),
        (None, Some(new)) => format!("new file mode {}\n", new.mode),
        (Some(old), None) => format!("deleted file mode {}\n", old.mode),
        (Some(old), Some(new)) if old.mode != new.mode => {
            format!("old mode {}\nnew mode {}\n", old.mode, new.mode)
        }
        (Some(_), Some(_)) => String::new(),
    };
    let [before, after] =
        [old, new].map(|side| side.and_then(|side| side.text.as_deref()).unwrap_or_default());
    let is_same_text = before == after;
    if is_same_text && modes.is_empty() {
        return Ok(());
    }
    let [a, b] = ["a/", "b/"].map(|prefix| quoted(prefix, path));
    write!(out, "diff --git {a} {b}\n{modes}")?;
    let [from, to] =
        [(old, &a), (new, &b)].map(|(side, name)| if side.is_some() { name } else { "/dev/null" });
    if is_same_text {
        return Ok(());
    }
    writeln!(out, "--- {from}\n+++ {to}")?;
    write_hunks(out, before, after)
}

fn write_hunks(out: &mut dyn Write, before: &[u8], after: &[u8]) -> io::Result<()> {
    let [old, new] = [before, after].map(|text| Vec::from_iter(text.split_inclusive(|byte| *byte == b'\n')));
    let steps =
        capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(Instant::now() + SEARCH_TIME));
    // The lines that each side has had so far.
    let (mut old_line, mut new_line) = (0, 0);
    for hunk in group_diff_ops(steps, CONTEXT_LINES) {
        if let Some(first) = hunk.first().filter(|first| first.tag() == DiffTag::Equal) {
            (old_line, new_line) = (first.old_range().start, first.new_range().start);
        }
        let old_count: usize = hunk.iter().map(|step| step.old_range().len()).sum();
        let new_count: usize = hunk.iter().map(|step| step.new_range().len()).sum();
        let range = |line: usize, count: usize| format!("{},{count}", line + usize::from(count > 0));
        writeln!(out, "@@ -{} +{} @@", range(old_line, old_count), range(new_line, new_count))?;
        for step in hunk {
            let [gone, added] =
                [old.get(step.old_range()), new.get(step.new_range())].map(Option::unwrap_or_default);
            match step.tag() {
                DiffTag::Equal => write_lines(out, b" ", gone)?,
                _ => write_lines(out, b"-", gone).and_then(|()| write_lines(out, b"+", added))?,
            }
        }
    }
    Ok(())
}

fn write_lines(out: &mut dyn Write, mark: &[u8], lines: &[&[u8]]) -> io::Result<()> {
    for line in lines {
        let end: &[u8] = if line.ends_with(b"\n") { b"" } else { b"\n\\ No newline at end of file\n" };
        out.write_all(&[mark, line, end].concat())?;
    }
    Ok(())
}

/// Spells a path as git does, in quotes and with octal escapes if it has anything but plain ASCII in it.
fn quoted(prefix: &str, path: &Path) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    let bytes = path.as_os_str().as_bytes();
    let spell = |byte: &u8| match byte {
        _ if is_plain(byte) || *byte == b' ' => char::from(*byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    let name = prefix.to_owned() + &String::from_iter(bytes.iter().map(spell));
    if bytes.iter().all(is_plain) { name } else { format!("\"{name}\"") }
}
