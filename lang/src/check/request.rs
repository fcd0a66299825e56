//! Checks a request: the phrase after `expect allow`, or the one given to `explain`.

use super::cursor::{Cursor, Result};
use super::rule::{self, Action};
use super::{condition, modifiers, target};
use crate::diagnostic::{Code, Diagnostic};
use crate::endpoint::Host;
use crate::path::PathPattern;
use crate::policy::{FileAction, Peer, Request};

/// A comma list of actions or targets gives one request for each.
pub fn read(c: &mut Cursor<'_>) -> Result<Vec<Request>> {
    let requests = match rule::action(c)? {
        Action::Files(actions) => {
            let paths = c.list(path);
            let asked = [FileAction::Read, FileAction::Write, FileAction::Exec]
                .into_iter()
                .filter(|a| actions.contains(a));
            asked
                .flat_map(|action| paths.iter().map(move |path| Request::File(action, path.clone())))
                .collect()
        }
        Action::Socket => c.list(|c| Ok(Request::File(FileAction::Socket, target::socket(c, path)?))),
        Action::Env => c.list(|c| target::variable(c).map(Request::Env)),
        Action::Gpu => c.list(|c| target::gpu(c).map(Request::Gpu)),
        Action::Listen => c.list(|c| target::ports(c).map(Request::Listen)),
        Action::Connect(protocol) => c.list(|c| {
            let endpoint = target::endpoint(c, false)?;
            let peer = match endpoint.host {
                Host::Name(name) => Peer::Name(name),
                Host::Localhost => Peer::Name("localhost".into()),
                Host::Block(block) if block.prefix_len() == block.max_prefix_len() => {
                    Peer::Address(block.addr())
                }
                _ => return Err(not_one(c, "host")),
            };
            Ok(Request::Connect(protocol, peer, endpoint.ports))
        }),
        Action::Syscall => return syscalls(c),
    };
    modifiers::plain(c, &["because"])?;
    Ok(requests)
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

fn not_one(c: &Cursor<'_>, what: &str) -> Diagnostic {
    let help = format!("name one {what} that the pattern would match");
    c.error(Code::BadRequest, format!("a request names one {what}, not a pattern"), help)
}
