//! Checks a request: the phrase after `expect allow`, or the one given to `explain`.

use super::cursor::{Cursor, Result};
use super::rule::{self, Action, Plain};
use super::target::not_one;
use super::{condition, mcp, modifiers, target, web};
use crate::diagnostic::Code;
use crate::path::PathPattern;
use crate::policy::{FileAction, Peer, Request};

/// A comma list of actions or targets gives one request for each.
pub fn read(c: &mut Cursor<'_>) -> Result<Vec<Request>> {
    let (requests, found) = match rule::action(c)? {
        Action::Web(service, verbs) => {
            let (requests, found) = web::requests(c, service, verbs)?;
            (requests.into_iter().map(Request::Web).collect(), found)
        }
        Action::Mcp => mcp::requests(c)?,
        Action::Syscall => return syscalls(c),
        Action::Plain(action) => {
            let accepted: &[_] =
                if let Plain::Connect(_) = action { &["by", "because"] } else { &["because"] };
            (targets(c, action), modifiers::plain(c, accepted)?)
        }
    };
    match found.by.as_slice() {
        [] => Ok(requests),
        [program] => {
            Ok(requests.into_iter().map(|request| Request::By(Box::new(request), program.clone())).collect())
        }
        _ => Err(c.error(Code::BadRequest, "a request is made by one program", "write a line for each")),
    }
}

fn targets(c: &mut Cursor<'_>, action: Plain) -> Vec<Request> {
    match action {
        Plain::Files(actions) => {
            let paths = c.list(path);
            let asked = [FileAction::Read, FileAction::Write, FileAction::Exec]
                .into_iter()
                .filter(|a| actions.contains(a));
            asked
                .flat_map(|action| paths.iter().map(move |path| Request::File(action, path.clone())))
                .collect()
        }
        Plain::Socket => c.list(|c| Ok(Request::File(FileAction::Socket, target::socket(c, path)?))),
        Plain::Env => c.list(|c| target::variable(c).map(Request::Env)),
        Plain::Gpu => c.list(|c| target::gpu(c).map(Request::Gpu)),
        Plain::Listen => c.list(|c| target::ports(c).map(Request::Listen)),
        Plain::Connect(protocol) => c.list(|c| {
            let endpoint = target::endpoint(c, false)?;
            let peer = Peer::of(&endpoint.host).ok_or_else(|| not_one(c, "host"))?;
            Ok(Request::Connect(protocol, peer, endpoint.ports))
        }),
    }
}

fn path(c: &mut Cursor<'_>) -> Result<PathPattern> {
    Some(target::any_path(c)?).filter(PathPattern::is_literal).ok_or_else(|| not_one(c, "path"))
}

fn syscalls(c: &mut Cursor<'_>) -> Result<Vec<Request>> {
    let calls = target::syscall_list(c);
    let mut args = [None; 6];
    if let Some(expr) = modifiers::plain(c, &["when", "because"])?.when
        && !condition::arguments(&condition::check(expr, &calls)?, &mut args)
    {
        let message = "a request gives each argument one value";
        return Err(c.error(Code::BadRequest, message, "for example: when { arg0 == 2 && arg1 == 1 }"));
    }
    Ok(calls.into_iter().map(|call| Request::Syscall(call, args)).collect())
}
