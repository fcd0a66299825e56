//! Hands a reload's rules on files and commands, and the sandbox's labels, from the supervisor to the broker.
//!
//! They are too long for a packet, so the order to init brings a socket of its own, which takes the rules
//! and then the answer.

use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use aee_confine::{Channel, Order};
use aee_files::{Rules, RulesUpdate};
use aee_plan::{CommandRule, Labels};
use serde::{Deserialize, Serialize};

use crate::questions::Unsettled;

/// Init answers from its event loop. That may be waiting for a walk of the workspace, but for nothing longer.
const PATIENCE: Duration = Duration::from_secs(60);

/// The rules that take the place of all those of their kind.
#[derive(Serialize, Deserialize)]
pub(crate) enum Update<'a> {
    Files(RulesUpdate<'a>),
    Commands(Vec<CommandRule>),
    Labels(Labels),
}

/// Rules that are ready to be sent.
pub struct NewRules(Vec<u8>);

impl NewRules {
    pub fn encode(rules: &Rules) -> io::Result<Self> {
        Ok(Self(serde_json::to_vec(&Update::Files(rules.to_update()))?))
    }

    pub fn encode_commands(rules: &[CommandRule]) -> io::Result<Self> {
        Ok(Self(serde_json::to_vec(&Update::Commands(rules.to_vec()))?))
    }

    /// Returns once the broker decides by these rules. After an error it may decide by either.
    pub fn send(&self, init: &Channel) -> io::Result<()> {
        self.exchange(init).map(drop)
    }

    fn exchange(&self, init: &Channel) -> io::Result<Result<(), Unsettled>> {
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.set_write_timeout(Some(PATIENCE))?;
        ours.set_read_timeout(Some(PATIENCE))?;
        init.send(&Order::ReplaceRules, &[theirs.as_fd()])?;
        drop(theirs);
        ours.write_all(&self.0)?;
        ours.shutdown(Shutdown::Write)?;
        Ok(serde_json::from_reader(BufReader::new(ours))?)
    }
}

/// Returns once the broker denies what these labels forbid. The inner error says why their sources must stay
/// closed for now. After the outer one the broker may go by the old labels or the new.
pub fn hold_labels(held: &Labels, init: &Channel) -> io::Result<Result<(), Unsettled>> {
    NewRules(serde_json::to_vec(&Update::Labels(held.clone()))?).exchange(init)
}

/// Reads the rules, has `put_in_force` take them, and tells the supervisor.
pub(crate) fn receive(
    stream: OwnedFd,
    put_in_force: impl FnOnce(Update<'_>) -> Result<(), Unsettled>,
) -> io::Result<()> {
    let mut stream = UnixStream::from(stream);
    let outcome = put_in_force(serde_json::from_reader(BufReader::new(&stream))?);
    stream.write_all(&serde_json::to_vec(&outcome)?)
}
