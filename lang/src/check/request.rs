//! Checks a request: the phrase after the verdict of an `expect`, or the one given to `explain`.
//!
//! A request is spelt like a rule, but each of its targets names one thing and is not a pattern.

use super::cursor::{Cursor, Result};
use super::rule::{self, Action, SimpleAction};
use super::target::pattern_not_allowed;
use super::{command, mcp, modifiers, signing, syscall_condition, target, web};
use crate::diagnostic::Code;
use crate::path::PathPattern;
use crate::policy::{Effect, FileAction, Peer, Request};
use crate::syscalls::MAX_ARGUMENTS;

/// Reads a request phrase. A list of actions or targets gives one request for each.
pub fn read(c: &mut Cursor<'_>) -> Result<Vec<Request>> {
    let (requests, modifiers) = match rule::action(c)? {
        Action::Web(service, verbs) => {
            let (requests, modifiers) = web::requests(c, service, verbs)?;
            (requests.into_iter().map(Request::Web).collect(), modifiers)
        }
        Action::Mcp => mcp::requests(c)?,
        Action::Syscall => return syscalls(c),
        Action::Simple(action) => {
            let accepted: &[_] =
                if let SimpleAction::Connect(_) = action { &["by", "because"] } else { &["because"] };
            (targets(c, action), modifiers::read_without_except(c, accepted)?)
        }
    };
    match modifiers.by.as_slice() {
        [] => Ok(requests),
        [program] => {
            Ok(requests.into_iter().map(|request| Request::By(Box::new(request), program.clone())).collect())
        }
        _ => Err(c.error(Code::BadRequest, "a request is made by one program", "write a line for each")),
    }
}

fn targets(c: &mut Cursor<'_>, action: SimpleAction) -> Vec<Request> {
    match action {
        SimpleAction::Files(actions) => {
            let paths = c.list(path);
            let asked = [FileAction::Read, FileAction::Write, FileAction::Exec]
                .into_iter()
                .filter(|a| actions.contains(a));
            asked
                .flat_map(|action| paths.iter().map(move |path| Request::File(action, path.clone())))
                .collect()
        }
        SimpleAction::Socket => c.list(|c| Ok(Request::File(FileAction::Socket, target::socket(c, path)?))),
        SimpleAction::Env => c.list(|c| target::variable(c).map(Request::Env)),
        SimpleAction::Gpu => c.list(|c| target::gpu(c).map(Request::Gpu)),
        SimpleAction::Sign => c.list(|c| signing::key(c).map(Request::Sign)),
        SimpleAction::Command => c.list(|c| command::line(c).map(Request::Command)),
        SimpleAction::Listen => c.list(|c| target::ports(c).map(Request::Listen)),
        SimpleAction::Connect(protocol) => c.list(|c| {
            let endpoint = target::endpoint(c, false)?;
            let peer = Peer::from_host(&endpoint.host).ok_or_else(|| pattern_not_allowed(c, "host"))?;
            Ok(Request::Connect(protocol, peer, endpoint.ports))
        }),
    }
}

fn path(c: &mut Cursor<'_>) -> Result<PathPattern> {
    if c.eat_word("program") {
        return target::installed_program(c, Effect::Allow);
    }
    Some(target::any_path(c)?).filter(PathPattern::is_literal).ok_or_else(|| pattern_not_allowed(c, "path"))
}

fn syscalls(c: &mut Cursor<'_>) -> Result<Vec<Request>> {
    let calls = target::syscall_list(c);
    let mut args = [None; MAX_ARGUMENTS];
    if let Some(expr) = modifiers::read_without_except(c, &["when", "because"])?.when
        && !syscall_condition::arguments(&syscall_condition::check(expr, &calls)?, &mut args)
    {
        let message = "a request gives each argument one value";
        return Err(c.error(Code::BadRequest, message, "for example: when { arg0 == 2 && arg1 == 1 }"));
    }
    Ok(calls.into_iter().map(|call| Request::Syscall(call, args)).collect())
}
