//! Checks a `use` statement, and applies its `except` targets to the rules that it brings in.
//!
//! An exception names no action. It is subtracted from every imported rule whose targets have its shape,
//! whether that rule allows or denies.

use super::cursor::{Cursor, Result};
use super::parameters::{self, Arguments};
use super::{beneath, command, modifiers, placeholder, target, web};
use crate::ast::ItemKind;
use crate::command::CommandPattern;
use crate::diagnostic::{Code, Span, nearest};
use crate::endpoint::{Endpoint, Ports};
use crate::path::{self, PathPattern};
use crate::policy::{Effect, Gpu, Kind, Rule, gpu_covers};
use crate::std_modules::STD;
use crate::syscalls::Syscall;
use crate::targets::Targets;
use crate::text::{Glob, unescape};
use crate::url::Url;

/// A checked `use` statement.
pub struct Import {
    pub module: Module,
    pub span: Span,
    pub arguments: Arguments,
    pub except: Vec<(Exception, Span)>,
}

/// What a `use` names: a built-in module, or a file by its path.
pub enum Module {
    Std(&'static str),
    File(String),
}

/// A target after `use ... except`. Its shape says which rules it subtracts from.
pub enum Exception {
    Path(PathPattern),
    /// A quoted name. One such as `"db"` can be read as both a variable and a host, and then has both parts.
    VariableOrHost(Option<Glob>, Option<Endpoint>),
    Ports(Ports),
    Syscalls(Vec<Syscall>),
    Gpu(Gpu),
    Url(Url),
    Command(CommandPattern),
}

pub fn read(c: &mut Cursor<'_>) -> Result<Import> {
    let module = match c.next() {
        Some(ItemKind::String(raw)) => {
            placeholder::refuse_interpolation(raw, &c.last_span)?;
            Module::File(unescape(raw))
        }
        Some(ItemKind::Word(word)) => Module::Std(built_in(c, word)?),
        other => return Err(c.expected(other, "a module", "use std.base")),
    };
    let span = c.last_span.clone();
    let arguments = parameters::arguments(c)?;
    let (_, except) =
        modifiers::read(c, &["except", "because"], |c| Ok((exception(c)?, c.last_span.clone())))?;
    Ok(Import { module, span, arguments, except })
}

fn built_in(c: &Cursor<'_>, word: &str) -> Result<&'static str> {
    let names = || STD.iter().map(|(name, _)| *name);
    names().find(|name| *name == word).ok_or_else(|| {
        let message = format!("`{word}` is not a built-in module");
        match nearest(word, names()).or_else(|| nearest(&format!("std.{word}"), names())) {
            _ if word.contains('/') || word.ends_with(".aee") => {
                c.error_with_fix(Code::UnknownModule, message, &format!("\"{word}\""))
            }
            Some(near) => c.error_with_fix(Code::UnknownModule, message, near),
            None => c.error(
                Code::UnknownModule,
                message,
                format!("use one of: {}", names().collect::<Vec<_>>().join(", ")),
            ),
        }
    })
}

fn exception(c: &mut Cursor<'_>) -> Result<Exception> {
    if c.eat_word("command") {
        return command::pattern(c).map(Exception::Command);
    }
    if c.eat_word("gpu") {
        return target::gpu(c).map(Exception::Gpu);
    }
    match c.peek() {
        Some(ItemKind::Word("program")) => target::program_path(c, Effect::Allow).map(Exception::Path),
        Some(ItemKind::Word("repository" | "env")) => target::socket(c, target::path).map(Exception::Path),
        Some(ItemKind::Word(word)) if word.starts_with(|c: char| c.is_ascii_digit()) => {
            target::ports(c).map(Exception::Ports)
        }
        Some(ItemKind::Word(word)) if !word.contains(['/', '.']) => {
            target::syscall_word(c).map(|word| Exception::Syscalls(crate::syscalls::expand(word).collect()))
        }
        Some(ItemKind::String(raw)) if raw.contains("://") && raw.starts_with(char::is_alphabetic) => {
            web::url(c).map(Exception::Url)
        }
        Some(ItemKind::String(raw)) if target::is_variable_pattern(raw) => {
            Ok(Exception::VariableOrHost(Some(Glob::parse(raw)), target::endpoint(c, false).ok()))
        }
        Some(ItemKind::String(raw)) if !raw.starts_with(['.', '~', '/']) && !raw.starts_with("**") => {
            target::endpoint(c, false).map(|endpoint| Exception::VariableOrHost(None, Some(endpoint)))
        }
        _ => target::path(c).map(Exception::Path),
    }
}

impl Exception {
    /// Takes this target out of a rule, and sets the rule to `None` if that removes it whole. Returns false
    /// if the rule cannot have matched the target.
    pub fn subtract_from(&self, rule: &mut Option<Rule>) -> bool {
        let allows = rule.as_ref().is_some_and(|rule| rule.effect == Effect::Allow);
        match (self, rule.as_mut().map(|rule| &mut rule.kind)) {
            (Self::Path(path), Some(Kind::Files { paths, .. } | Kind::HarmfulWrites(paths))) => {
                add_exception(paths, path, PathPattern::may_overlap)
            }
            (Self::Path(path), Some(Kind::Directories { paths, .. })) => {
                let covered = |directory: &mut PathPattern| {
                    let names: Vec<_> = directory.segments.iter().filter_map(|s| s.literal()).collect();
                    directory.anchor == path.anchor
                        && !path::matching_depths(&path.segments, &names).is_empty()
                };
                paths.extract_if(.., covered).count() > 0
            }
            (Self::Path(path), Some(Kind::Signing(keys))) => {
                keys.extract_if(.., |key| key.is_under(path)).count() > 0
            }
            (Self::VariableOrHost(Some(glob), _), Some(Kind::Env(names))) => {
                add_exception(names, glob, Glob::may_overlap)
            }
            (Self::VariableOrHost(Some(glob), _), Some(Kind::SetEnv { name, .. })) => {
                glob.matches(name) && rule.take().is_some()
            }
            (Self::VariableOrHost(Some(glob), _), Some(Kind::Directories { variable, .. })) => {
                variable.take_if(|name| glob.matches(name)).is_some()
            }
            (Self::VariableOrHost(_, Some(endpoint)), Some(Kind::Connect { endpoints, .. })) => {
                add_exception(endpoints, endpoint, Endpoint::may_overlap)
            }
            (Self::VariableOrHost(_, Some(endpoint)), Some(Kind::Web(web))) => [true, false]
                .map(|secure| {
                    add_exception(&mut web.urls, &Url::whole_host(secure, endpoint.clone()), Url::overlaps)
                })
                .contains(&true),
            (Self::Url(url), Some(Kind::Web(web))) => {
                let url = match web.service {
                    service if service.is_git() => url.repository(),
                    service if service.row().has_base => url.clone().trimmed(),
                    _ => url.clone(),
                };
                // A `deny` is lifted from the whole subtree only if one of its own targets is that subtree.
                let is_wanted = |subtree: &Url| allows || web.urls.list.contains(subtree);
                let each = beneath::patterns(&url, web.service, is_wanted);
                each.iter().filter(|url| add_exception(&mut web.urls, *url, Url::overlaps)).count() > 0
            }
            (Self::VariableOrHost(Some(glob), _), Some(Kind::Stdio(servers, _))) => {
                servers.extract_if(.., |server| glob.matches(server)).count() > 0
            }
            (Self::VariableOrHost(_, Some(endpoint)), Some(Kind::Stdio(servers, _))) => {
                servers
                    .extract_if(.., |server| endpoint.host.to_string().eq_ignore_ascii_case(server))
                    .count()
                    > 0
            }
            (Self::VariableOrHost(_, Some(endpoint)), Some(Kind::Route(route))) => {
                endpoint.may_overlap(&route.to.endpoint) && rule.take().is_some()
            }
            (Self::Url(url), Some(Kind::Route(route))) => url.overlaps(&route.to) && rule.take().is_some(),
            (Self::Ports(ports), Some(Kind::Listen(list))) => {
                add_exception(list, ports, |a, b| a.overlap(*b))
            }
            (Self::Syscalls(gone), Some(Kind::Syscalls { calls, .. })) => {
                gone.iter().filter(|call| calls.remove(call)).count() > 0
            }
            (Self::Command(command), Some(Kind::Commands(list))) => {
                add_exception(list, command, CommandPattern::may_overlap)
            }
            (Self::Gpu(gpu), Some(Kind::Gpu(list))) => {
                add_exception(list, gpu, |a, b| gpu_covers(a, b) != Some(false))
            }
            _ => false,
        }
    }
}

/// Adds `exception` if it overlaps one of the targets, and returns whether it did.
fn add_exception<T: Clone>(
    targets: &mut Targets<T>,
    exception: &T,
    overlap: impl Fn(&T, &T) -> bool,
) -> bool {
    let applies = targets.list.iter().any(|target| overlap(target, exception));
    if applies {
        targets.except.push(exception.clone());
    }
    applies
}
