//! Reads the action of a rule or a request, and checks the rules that the gateway does not inspect.
//!
//! These are the rules on files, sockets, variables, connections, ports, GPUs and system calls, and also
//! `private`, `cache` and `set`.

use super::presentation;
use std::collections::BTreeSet;

use super::cursor::{Cursor, Result};
use super::modifiers::{self, Modifiers};
use super::{command, placeholder, signing, syscall_condition, target, web};
use crate::ast::ItemKind;
use crate::diagnostic::Code;
use crate::path::Anchor;
use crate::policy::{Effect, FileAction, Kind, Protocol};
use crate::targets::Targets;
use crate::text::unescape;
use crate::web::Service;

const COMMON_MODIFIERS: &[&str] = &["except", "because", "optional"];
const MAX_LISTEN_PORTS: u16 = 256;

/// The words that say what a rule or a request is about.
pub enum Action {
    Simple(SimpleAction),
    Syscall,
    Mcp,
    /// An inspected service, with its methods or operations. `git fetch, push` is a push with the verb
    /// `fetch`.
    Web(Service, Vec<&'static str>),
}

/// An action that takes a list of targets and no `when`.
pub enum SimpleAction {
    Files(Vec<FileAction>),
    Socket,
    Env,
    Connect(Protocol),
    Listen,
    Gpu,
    Sign,
    Command,
}

/// Reads the words between `allow` and the targets. A request starts with the same words.
pub fn action(c: &mut Cursor<'_>) -> Result<Action> {
    let mut known = vec!["read", "write", "exec", "socket", "env", "syscall", "connect", "listen", "gpu"];
    known.extend(Service::all().map(Service::first_word));
    known.push("command");
    known.dedup();
    let word = c.keyword("an action", &known)?;
    match Service::all().find(|service| service.first_word() == word) {
        Some(Service::Mcp) => Ok(Action::Mcp),
        Some(service) if service.is_git() && c.eat_word("sign") => Ok(Action::Simple(SimpleAction::Sign)),
        Some(service) => web::action(c, service).map(|(service, verbs)| Action::Web(service, verbs)),
        None if word == "syscall" => Ok(Action::Syscall),
        None => simple_action(c, word).map(Action::Simple),
    }
}

fn simple_action(c: &mut Cursor<'_>, word: &str) -> Result<SimpleAction> {
    let file_action = |word| match word {
        "read" => FileAction::Read,
        "write" => FileAction::Write,
        _ => FileAction::Exec,
    };
    Ok(match word {
        "socket" => SimpleAction::Socket,
        "env" => SimpleAction::Env,
        "gpu" => SimpleAction::Gpu,
        "command" => SimpleAction::Command,
        "listen" if c.eat_word("udp") => {
            return Err(c.error(
                Code::Syntax,
                "`listen` opens TCP ports only",
                "a server inside can bind a UDP port with no rule",
            ));
        }
        "listen" => SimpleAction::Listen,
        "connect" if c.eat_word("udp") => SimpleAction::Connect(Protocol::Udp),
        "connect" if c.eat_word("tcp") => {
            return Err(c.error_with_fix(
                Code::Syntax,
                "`connect` means TCP unless it says `udp`".into(),
                "",
            ));
        }
        "connect" => SimpleAction::Connect(Protocol::Tcp),
        first => {
            let mut actions = vec![file_action(first)];
            while c.eat_comma() {
                actions.push(file_action(c.keyword("a file action", &["read", "write", "exec"])?));
            }
            SimpleAction::Files(actions)
        }
    })
}

/// Reads the targets and modifiers that follow a simple action.
pub fn allow_or_deny<'a>(
    c: &mut Cursor<'a>,
    effect: Effect,
    action: SimpleAction,
) -> Result<(Kind, Modifiers<'a>)> {
    match action {
        SimpleAction::Files(actions) => {
            let runs = actions.contains(&FileAction::Exec);
            let entry = |c: &mut _| if runs { target::program_path(c, effect) } else { target::path(c) };
            let mut accepted = usual_modifiers(effect);
            match (effect, actions.as_slice()) {
                (Effect::Deny, [FileAction::Write]) => accepted.extend(["unless", "if"]),
                (Effect::Deny, actions) if actions.contains(&FileAction::Read) => accepted.push("instead"),
                (Effect::Allow, actions) if !actions.contains(&FileAction::Write) => {
                    accepted.extend(presentation::PRESENTATION_MODIFIERS)
                }
                _ => {}
            }
            let list = c.list(entry);
            let (modifiers, except) = modifiers::read(c, &accepted, entry)?;
            if actions.contains(&FileAction::Write)
                && list.iter().any(|path| matches!(path.anchor, Anchor::Program(_)))
            {
                return Err(c.error(
                    Code::BadPath,
                    "a `program` cannot be written",
                    "give it an `allow exec` of its own",
                ));
            }
            if let Some(presentation) = &modifiers.presentation {
                presentation::check_presentation(c, presentation, &list)?;
            }
            let paths = Targets { list, except };
            Ok((
                if modifiers.if_harmful {
                    Kind::HarmfulWrites(paths)
                } else {
                    Kind::Files { actions, paths }
                },
                modifiers,
            ))
        }
        SimpleAction::Socket => {
            let kind = |paths| Kind::Files { actions: vec![FileAction::Socket], paths };
            targets(c, &usual_modifiers(effect), |c| target::socket(c, target::path), kind)
        }
        SimpleAction::Env => targets(c, &usual_modifiers(effect), target::variable_pattern, Kind::Env),
        SimpleAction::Gpu => targets(c, COMMON_MODIFIERS, target::gpu, Kind::Gpu),
        SimpleAction::Command if effect == Effect::Deny => {
            targets(c, &usual_modifiers(effect), command::pattern, Kind::Commands)
        }
        SimpleAction::Command => targets(c, COMMON_MODIFIERS, command::pattern, Kind::Commands),
        SimpleAction::Sign => {
            let keys = c.list(signing::key);
            let mut accepted = vec!["because", "optional"];
            if effect == Effect::Deny {
                accepted.push("quiet");
            }
            Ok((Kind::Signing(keys), modifiers::read_without_except(c, &accepted)?))
        }
        SimpleAction::Listen => {
            let list = c.list(|c| match target::ports(c)? {
                ports if effect == Effect::Allow && ports.last - ports.first >= MAX_LISTEN_PORTS => {
                    let message = format!("a range can open at most {MAX_LISTEN_PORTS} ports of the host");
                    Err(c.error(
                        Code::TooLarge,
                        message,
                        "name the ports that the server uses: allow listen 3000",
                    ))
                }
                ports => Ok(ports),
            });
            let (modifiers, except) = modifiers::read(c, &usual_modifiers(effect), target::ports)?;
            Ok((Kind::Listen(Targets { list, except }), modifiers))
        }
        SimpleAction::Connect(protocol) => {
            let list = c.list(|c| target::endpoint(c, effect == Effect::Allow));
            let accepted = [usual_modifiers(effect), vec!["by"]].concat();
            let (modifiers, except) = modifiers::read(c, &accepted, |c| target::endpoint(c, false))?;
            if protocol == Protocol::Udp && !modifiers.by.is_empty() {
                return Err(c.unsupported("by` on `connect udp"));
            }
            Ok((Kind::Connect { protocol, endpoints: Targets { list, except } }, modifiers))
        }
    }
}

pub fn syscalls<'a>(c: &mut Cursor<'a>, effect: Effect) -> Result<(Kind, Modifiers<'a>)> {
    let mut calls = target::syscall_list(c);
    let (modifiers, except) =
        modifiers::read(c, &[usual_modifiers(effect), vec!["when"]].concat(), target::syscall_word)?;
    for call in BTreeSet::from_iter(except).into_iter().flat_map(crate::syscalls::expand) {
        calls.remove(&call);
    }
    let when = modifiers.when.map(|expr| syscall_condition::check(expr, &calls)).transpose()?;
    Ok((Kind::Syscalls { calls, when }, modifiers))
}

/// Returns the modifiers of a rule that can draw a warning. An `allow` takes `trusted`, which accepts the
/// warning.
fn usual_modifiers(effect: Effect) -> Vec<&'static str> {
    let mut accepted = COMMON_MODIFIERS.to_vec();
    accepted.push(if effect == Effect::Allow { "trusted" } else { "quiet" });
    accepted
}

fn targets<'a, T>(
    c: &mut Cursor<'a>,
    accepted: &[&str],
    entry: impl Fn(&mut Cursor<'a>) -> Result<T>,
    kind: impl FnOnce(Targets<T>) -> Kind,
) -> Result<(Kind, Modifiers<'a>)> {
    let list = c.list(&entry);
    let (modifiers, except) = modifiers::read(c, accepted, &entry)?;
    Ok((kind(Targets { list, except }), modifiers))
}

/// Reads the targets of a `cache` if `kept` is set, and otherwise those of a `private`.
pub fn directories(c: &mut Cursor<'_>, kept: bool) -> Result<Kind> {
    let paths = c.list(target::directory);
    let variable = c.eat_word("as").then(|| target::variable(c)).transpose()?;
    if variable.is_some() && paths.len() > 1 {
        return Err(c.error(
            Code::BadModifier,
            "a variable can name only one directory",
            "give that one a statement of its own",
        ));
    }
    Ok(Kind::Directories { kept, paths, variable })
}

pub fn set(c: &mut Cursor<'_>) -> Result<Kind> {
    const EXAMPLE: &str = "set env \"CI\" = \"1\"";
    c.keyword("something to set", &["env"])?;
    let name = target::variable(c)?;
    match c.next() {
        Some(ItemKind::Assign) => {
            let raw = c.free_text("the value", EXAMPLE)?;
            c.warn(placeholder::warning_for_value(raw, &c.last_span));
            Ok(Kind::SetEnv { name, value: unescape(raw) })
        }
        other => Err(c.expected(other, "`=`", EXAMPLE)),
    }
}
