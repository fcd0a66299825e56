//! Describes who gave an order on the control socket.

use serde::Serialize;

/// The process at the other end of a control connection. It is `unmapped.aee.by` in the order's record.
#[derive(Clone, Serialize)]
pub struct Caller {
    pub uid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<i32>,
    /// The path of its executable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
}

impl Caller {
    /// Looks up the names that go with a socket's peer credentials. Call it while the peer awaits its reply.
    pub fn of_peer(uid: u32, pid: Option<i32>) -> Self {
        let executable = pid.and_then(|pid| std::fs::read_link(format!("/proc/{pid}/exe")).ok());
        let accounts = std::fs::read("/etc/passwd").unwrap_or_default();
        let user = user_name(&String::from_utf8_lossy(&accounts), uid);
        Self { uid, user, pid, program: executable.map(|path| path.to_string_lossy().into_owned()) }
    }
}

fn user_name(accounts: &str, uid: u32) -> Option<String> {
    accounts.lines().find_map(|account| {
        let mut fields = account.split(':');
        let name = fields.next()?;
        (fields.nth(1)?.parse() == Ok(uid)).then(|| name.to_owned())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_found_by_its_own_id_and_not_by_its_groups() {
        let accounts = "# note\nroot:x:0:7::/root:/bin/sh\nada:x:7:0::/home/ada:/bin/sh\n";
        assert_eq!([7, 8].map(|uid| user_name(accounts, uid)), [Some("ada".to_owned()), None]);
    }
}
