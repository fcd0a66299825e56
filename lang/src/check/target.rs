//! Reads a single target of each kind: a path, a program, a variable, an endpoint, a system call or a GPU.
//!
//! Rules, requests and the `except` of a `use` share these readers, so a target is spelt the same in each.

use std::collections::BTreeSet;

use super::cursor::{Cursor, Result};
use crate::ast::ItemKind;
use crate::diagnostic::{Code, Diagnostic, nearest};
use crate::endpoint::{Endpoint, Ports};
use crate::path::{Anchor, PathPattern};
use crate::policy::{Effect, Gpu};
use crate::syscalls::{self, Syscall};
use crate::text::Glob;

/// The number of hexadecimal digits in each group of a UUID.
const UUID_GROUP_LENGTHS: [usize; 5] = [8, 4, 4, 4, 12];

/// Reads a path that may hold `..`, as a request's may.
pub fn any_path(c: &mut Cursor<'_>) -> Result<PathPattern> {
    if c.eat_word("repository") {
        let raw = if let Some(ItemKind::String(_)) = c.peek() { c.string("", "")? } else { "" };
        if raw.starts_with(['/', '~']) {
            let message = "after `repository` comes a path inside the git directory";
            return Err(c.error(Code::BadPath, message, "to name both, put a comma between them"));
        }
        return PathPattern::parse_relative(Anchor::Repository, raw, &c.last_span);
    }
    if let Some(ItemKind::Word(word)) = c.peek()
        && nearest(word, ["repository"]).is_some()
    {
        c.keyword("a target", &["repository"])?;
    }
    PathPattern::parse(c.string("a path", "\"./src\"")?, &c.last_span)
}

/// Reads a rule's path pattern, and warns of shell wildcards that the language does not have.
pub fn path(c: &mut Cursor<'_>) -> Result<PathPattern> {
    let path = any_path(c)?.refuse_parent_dir(&c.last_span)?;
    let from_a_shell = |name: &str| {
        name.contains('?')
            || (name.contains('{') && name.contains(','))
            || (name.contains('[') && name.contains('*'))
    };
    if c.last_text().split('/').any(from_a_shell) {
        let message = "only `*` and `**` are wildcards, so this matches `?`, `[]` and `{}` as they stand";
        c.warn(Some(c.error(Code::NoEffect, message, "list each path, as in: \"./*.pem\", \"./*.key\"")));
    }
    Ok(path)
}

/// Reads the target of `exec`. An author who writes a bare name there means a program on `PATH`, so it gets
/// its own help in place of that for a relative path.
pub fn program_path(c: &mut Cursor<'_>, effect: Effect) -> Result<PathPattern> {
    if c.eat_word("program") {
        return installed_program(c, effect);
    }
    let is_bare = |raw: &str| raw.starts_with(char::is_alphanumeric) && !raw.contains(['/', '$']);
    let name = match c.peek() {
        Some(ItemKind::String(raw)) if is_bare(raw) => c.string("", "")?,
        _ => return path(c),
    };
    let message = "this is a program's name, and `exec` takes a path";
    Err(match effect {
        _ if name.contains(' ') => {
            c.error(Code::BadPath, message, "a rule cannot name a program's arguments")
        }
        Effect::Deny => c.error_with_fix(Code::BadPath, message.into(), &format!("\"/**/{name}\"")),
        Effect::Allow => c.error_with_fix(Code::BadPath, message.into(), &format!("program \"{name}\"")),
    })
}

/// Reads the name that follows `program`.
pub fn installed_program(c: &mut Cursor<'_>, effect: Effect) -> Result<PathPattern> {
    let name = c.string("a program's name", "program \"node\"")?;
    if effect == Effect::Deny {
        let help =
            format!("its installation may hold other programs, so name the file: deny exec \"/**/{name}\"");
        return Err(c.error(Code::BadPath, "only an `allow` can name a `program`", help));
    } else if name.starts_with('.')
        || name.is_empty()
        || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
    {
        let help = "write the name that you type in a shell, or drop `program` and write a path";
        return Err(c.error(Code::BadPath, "this is not the name of one program", help));
    }
    Ok(PathPattern { anchor: Anchor::Program(name.to_owned()), segments: Vec::new() })
}

/// Reads `env "NAME"`, or else calls `path`.
pub fn socket(c: &mut Cursor<'_>, path: fn(&mut Cursor<'_>) -> Result<PathPattern>) -> Result<PathPattern> {
    if !c.eat_word("env") {
        return path(c);
    }
    Ok(PathPattern { anchor: Anchor::Variable(variable(c)?), segments: Vec::new() })
}

/// Reads the target of a `private` or a `cache`.
pub fn directory(c: &mut Cursor<'_>) -> Result<PathPattern> {
    let path = path(c)?;
    let whole_tree = path.segments.is_empty() && path.anchor == Anchor::Root;
    if !path.is_literal() || path.anchor == Anchor::Repository || whole_tree {
        let message = "this must be one directory below the root, with no `*`";
        return Err(c.error(
            Code::BadPath,
            message,
            "name each directory, as in: cache \"~/.npm\", \"~/.cache\"",
        ));
    }
    Ok(path)
}

/// Reads the literal path of one file, which the shim will read.
pub fn file(c: &mut Cursor<'_>, example: &str) -> Result<PathPattern> {
    let path =
        PathPattern::parse(c.string("a path", example)?, &c.last_span)?.refuse_parent_dir(&c.last_span)?;
    if !path.is_literal() || path.segments.is_empty() {
        return Err(c.error(Code::BadPath, "this must be one file, with no `*`", "write its whole path"));
    }
    Ok(path)
}

/// Reads the target of `by`, which is a name to find on `PATH`, or a path.
pub fn program(c: &mut Cursor<'_>) -> Result<String> {
    let glob = Glob::parse(c.string("a program", "\"curl\"")?);
    let anchored = |name: &&str| {
        !name.is_empty()
            && (!name.contains('/') || ["/", "./", "~/"].iter().any(|start| name.starts_with(start)))
    };
    glob.literal().filter(anchored).map(str::to_owned).ok_or_else(|| {
        let help = "write a name such as \"curl\", or a path that starts with /, ./ or ~/";
        c.error(Code::BadPath, "this must be one program, with no `*`", help)
    })
}

/// Returns the error for a pattern in a place that takes exactly one `what`.
pub fn pattern_not_allowed(c: &Cursor<'_>, what: &str) -> Diagnostic {
    let help = format!("name one {what} that the pattern would match");
    c.error(Code::BadRequest, format!("a request names one {what}, not a pattern"), help)
}

pub fn is_variable_pattern(raw: &str) -> bool {
    !raw.is_empty() && raw.bytes().all(|b| b.is_ascii_alphanumeric() || b"_*".contains(&b))
}

pub fn variable_pattern(c: &mut Cursor<'_>) -> Result<Glob> {
    let raw = c.string("a variable's name", "\"EDITOR\"")?;
    if !is_variable_pattern(raw) {
        let help = match raw.split_once('=') {
            Some((name, value)) => format!("to give it a value: set env \"{name}\" = \"{value}\""),
            None => "write the name alone, as in \"EDITOR\" or \"LC_*\"".to_owned(),
        };
        return Err(c.error(Code::BadVariable, "a variable's name holds only letters, digits and `_`", help));
    }
    Ok(Glob::parse(raw))
}

pub fn variable(c: &mut Cursor<'_>) -> Result<String> {
    let name = variable_pattern(c)?.literal().map(str::to_owned);
    name.ok_or_else(|| {
        c.error(Code::BadVariable, "this must be one variable, with no `*`", "write its whole name")
    })
}

pub fn endpoint(c: &mut Cursor<'_>, needs_port: bool) -> Result<Endpoint> {
    Endpoint::parse(c.string("a host and port", "\"db.example:5432\"")?, needs_port, &c.last_span)
}

pub fn ports(c: &mut Cursor<'_>) -> Result<Ports> {
    Ports::parse(c.word("a port", "3000")?, &c.last_span)
}

/// Reads a list of calls and groups, and expands the groups.
pub fn syscall_list(c: &mut Cursor<'_>) -> BTreeSet<Syscall> {
    let named: BTreeSet<_> = c.list(syscall_word).into_iter().collect();
    named.into_iter().flat_map(syscalls::expand).collect()
}

/// Reads the name of a call or a group.
pub fn syscall_word<'a>(c: &mut Cursor<'a>) -> Result<&'a str> {
    let word = c.word("a system call", "ptrace")?;
    let known = Syscall::named(word).is_some() || syscalls::group_names().any(|group| group == word);
    known.then_some(word).ok_or_else(|| {
        let message = format!("`{word}` is not a system call or group");
        match nearest(word, Syscall::all().map(|call| call.name).chain(syscalls::group_names())) {
            Some(near) => c.error_with_fix(Code::UnknownSyscall, message, near),
            None => {
                let groups = syscalls::group_names().collect::<Vec<_>>().join(", ");
                c.error(
                    Code::UnknownSyscall,
                    message,
                    format!("`aeepc show @GROUP` lists the calls of: {groups}"),
                )
            }
        }
    })
}

/// Reads an index, a UUID in quotes, or `all`.
pub fn gpu(c: &mut Cursor<'_>) -> Result<Gpu> {
    let uuid = |text: &str| {
        let digits = text.to_ascii_lowercase().strip_prefix("gpu-")?.to_owned();
        let groups = digits
            .split('-')
            .map(|group| group.bytes().all(|b| b.is_ascii_hexdigit()).then_some(group.len()));
        groups.eq(UUID_GROUP_LENGTHS.map(Some)).then(|| Gpu::Uuid(format!("GPU-{digits}")))
    };
    let plain = |word: &str| if word == "all" { Some(Gpu::All) } else { word.parse().ok().map(Gpu::Index) };
    let found = match c.next() {
        Some(ItemKind::Word(word)) if uuid(word).is_some() => {
            return Err(c.error_with_fix(
                Code::Syntax,
                "a UUID goes in quotes".into(),
                &format!("\"{word}\""),
            ));
        }
        Some(ItemKind::String(raw)) if plain(raw).is_some() => {
            return Err(c.error_with_fix(Code::Syntax, "only a UUID goes in quotes".into(), raw));
        }
        Some(ItemKind::String(raw)) if raw.starts_with("MIG-") => return Err(c.unsupported("MIG instances")),
        Some(ItemKind::Word(word)) => plain(word),
        Some(ItemKind::String(raw)) => uuid(raw),
        other => return Err(c.expected(other, "a GPU", "allow gpu 0")),
    };
    found.ok_or_else(|| {
        let help = "write `all`, or an index or a whole \"GPU-...\" UUID as `nvidia-smi -L` lists them; for several: 0, 1, 2";
        c.error(Code::BadGpu, "this does not name a GPU", help)
    })
}

pub fn secret_name(c: &mut Cursor<'_>) -> Result<String> {
    let name = c.word("a secret's name", "forge")?;
    if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)) {
        return Err(c.error(
            Code::BadName,
            "a secret's name holds only letters, digits, `_` and `-`",
            "secret forge = env \"FORGE_TOKEN\"",
        ));
    }
    Ok(name.to_owned())
}

/// A label's name is part of the name of an extended attribute.
const MAX_LABEL_BYTES: usize = 64;

pub fn label_name(c: &mut Cursor<'_>) -> Result<String> {
    let name = c.word("a label's name", "private")?;
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if is_plain && name.len() <= MAX_LABEL_BYTES && name != "on" && !crate::lexer::MODIFIERS.contains(&name) {
        return Ok(name.to_owned());
    }
    let message =
        format!("a label's name is up to {MAX_LABEL_BYTES} letters, digits, `_` and `-`, and no keyword");
    Err(c.error(Code::BadName, message, "for example: label private on read \"./customers\""))
}
