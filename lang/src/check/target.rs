//! Reads one target of each kind.

use std::collections::BTreeSet;
use std::time::Duration;

use super::cursor::{Cursor, Result};
use crate::ast::ItemKind;
use crate::diagnostic::{Code, nearest};
use crate::endpoint::{Endpoint, Ports};
use crate::path::{Anchor, PathPattern};
use crate::syscalls::{self, Syscall};
use crate::text::Glob;

/// A path as a request may give it.
pub fn any_path(c: &mut Cursor<'_>) -> Result<PathPattern> {
    if c.eat_word("repository") {
        let raw = if let Some(ItemKind::String(_)) = c.peek() { c.string("", "")? } else { "" };
        if raw.starts_with(['/', '~']) {
            let message = "after `repository` comes a path inside the git directory";
            return Err(c.error(Code::BadPath, message, "to name both, put a comma between them"));
        }
        return PathPattern::under(Anchor::Repository, raw, &c.last);
    }
    if let Some(ItemKind::Word(word)) = c.peek()
        && nearest(word, ["repository"]).is_some()
    {
        c.keyword("a target", &["repository"], &[])?;
    }
    PathPattern::parse(c.string("a path", "\"./src\"")?, &c.last)
}

pub fn path(c: &mut Cursor<'_>) -> Result<PathPattern> {
    let path = any_path(c)?.refuse_climbing(&c.last)?;
    let from_a_shell = |name: &str| {
        name.contains('?')
            || (name.contains('{') && name.contains(','))
            || (name.contains('[') && name.contains('*'))
    };
    if c.warning.is_none() && c.last_text().split('/').any(from_a_shell) {
        let message = "only `*` and `**` are wildcards, so this matches `?`, `[]` and `{}` as they stand";
        c.warning = Some(c.error(Code::NoEffect, message, "list each path, as in: \"./*.pem\", \"./*.key\""));
    }
    Ok(path)
}

/// `env "NAME"`, or else what `path` reads.
pub fn socket(c: &mut Cursor<'_>, path: fn(&mut Cursor<'_>) -> Result<PathPattern>) -> Result<PathPattern> {
    if !c.eat_word("env") {
        return path(c);
    }
    Ok(PathPattern { anchor: Anchor::Variable(variable(c)?), segments: Vec::new() })
}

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

pub fn is_variable_pattern(raw: &str) -> bool {
    !raw.is_empty() && raw.bytes().all(|b| b.is_ascii_alphanumeric() || b"_*".contains(&b))
}

pub fn variables(c: &mut Cursor<'_>) -> Result<Glob> {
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
    let name = variables(c)?.literal().map(str::to_owned);
    name.ok_or_else(|| {
        c.error(Code::BadVariable, "this must be one variable, with no `*`", "write its whole name")
    })
}

pub fn endpoint(c: &mut Cursor<'_>, needs_port: bool) -> Result<Endpoint> {
    Endpoint::parse(c.string("a host and port", "\"db.example:5432\"")?, needs_port, &c.last)
}

pub fn ports(c: &mut Cursor<'_>) -> Result<Ports> {
    Ports::parse(c.word("a port", "3000")?, &c.last)
}

/// A comma list of calls and groups.
pub fn syscall_list(c: &mut Cursor<'_>) -> BTreeSet<Syscall> {
    let named: BTreeSet<_> = c.list(syscall_word).into_iter().collect();
    named.into_iter().flat_map(syscalls::called).collect()
}

/// The name of a call or a group.
pub fn syscall_word<'a>(c: &mut Cursor<'a>) -> Result<&'a str> {
    let word = c.word("a system call", "ptrace")?;
    let known = Syscall::named(word).is_some() || syscalls::group_names().any(|group| group == word);
    known.then_some(word).ok_or_else(|| {
        let message = format!("`{word}` is not a system call or group");
        match nearest(word, Syscall::all().map(|call| call.name).chain(syscalls::group_names())) {
            Some(near) => c.fix(Code::UnknownSyscall, message, near),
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

/// `90s`, `1.5h` or `1h30m`.
pub fn duration(c: &mut Cursor<'_>) -> Result<Duration> {
    let word = c.word("a length of time", "2h")?;
    let (mut rest, mut seconds) = (word, 0.0);
    while let Some((number, tail)) =
        rest.split_at_checked(rest.find(char::is_alphabetic).unwrap_or(rest.len()))
        && let Some((unit, tail)) =
            tail.split_at_checked(tail.find(|c: char| !c.is_alphabetic()).unwrap_or(tail.len()))
        && let Some((_, scale)) = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86400.0)]
            .iter()
            .find(|(name, _)| *name == unit)
        && let Some(number) = number.parse::<f64>().ok().filter(|_| !number.starts_with(['-', '+']))
    {
        (rest, seconds) = (tail, seconds + number * scale);
    }
    if rest.is_empty() && (0.001..=3650.0 * 86400.0).contains(&seconds) {
        return Ok(Duration::from_millis((seconds * 1000.0).round() as u64));
    }
    let help = "write a number and its unit (ms, s, m, h or d) with no space, as in: limit time 90s";
    Err(c.error(Code::BadDuration, format!("`{word}` is not a length of time from 1ms to 3650d"), help))
}
