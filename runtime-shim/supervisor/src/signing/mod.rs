//! Carries out `git sign`: gives the sandbox an agent of its own, and keeps the private keys from it.
//!
//! A sandbox without the rule gets nothing. If its commits would fail for that, the launch names the missing line.

mod git_settings;
mod keys;
mod record;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_confine::{Context, MountKind, MountStep};
use aee_files::{Controls, Places, Scratch, Unenforced, View, find_outside, supply_late};
use aee_plan::{Access, Effect, SigningRule};
use aee_signing::{OpenSsh, Server, Signer};

use self::git_settings::GitSettings;
use self::keys::{KeyLabel, Keys};
use self::record::SigningRecorder;
use crate::error::Error;
use crate::network::Recorder;
use crate::options::Options;

const AGENT_VARIABLE: &str = "SSH_AUTH_SOCK";
/// The path of the agent's socket inside the sandbox.
const AGENT_SOCKET: &str = "/dev/aee/ssh-agent";

type Environment = BTreeMap<OsString, OsString>;
pub type RunningAgent = Server<KeyLabel>;

/// The keys that a launch signs with. They are found before the files are resolved.
pub struct SigningSetup {
    keys: Keys,
}

/// A sandbox's agent. Dropping it removes the socket.
pub struct SigningAgent {
    /// This is taken when the agent starts. Init drops its copy.
    pub idle: Option<IdleAgent>,
    _directory: Scratch,
}

pub struct IdleAgent {
    listener: UnixListener,
    keys: Keys,
    signer: Signer,
}

impl SigningSetup {
    /// Returns `None` if the launch has nothing to do with signing. `controls` gains the files that a signature
    /// depends on, and `unenforced` each rule whose key cannot be read.
    pub fn find(
        options: &Options,
        places: &Places,
        controls: &mut Controls,
        unenforced: &mut Vec<Unenforced>,
    ) -> Result<Option<Self>, Error> {
        let rules = &options.plan.signing;
        let has_rule = rules.iter().any(|rule| rule.effect == Effect::Allow);
        if !has_rule && (options.probe.is_some() || !places.repository.may_sign_with_ssh()) {
            return Ok(None);
        }
        Ok(Some(Self { keys: Keys::find(rules, places, controls, unenforced)? }))
    }

    /// Adds to `steps` and `environment` what git needs to sign, and returns the agent if the sandbox gets one.
    pub fn supply(
        self,
        view: &View,
        (steps, environment): (&mut Vec<MountStep>, &mut Environment),
        notices: &mut Vec<String>,
    ) -> Result<Option<SigningAgent>, Error> {
        let settings = GitSettings::read(view).unwrap_or_else(|error| {
            notices.push(format!("git's settings on signing could not be read: {error}"));
            GitSettings::none(view)
        });
        let configured = settings.key();
        let found = configured.as_ref().map(|key| self.keys.judge(key, &view.places));
        let lends_agent =
            environment.get(OsStr::new(AGENT_VARIABLE)).is_some_and(|path| is_granted(view, path));

        if self.keys.allowed.is_empty() {
            if let (Some(configured), Some(Err(unallowed))) = (configured, found)
                && !environment.contains_key(OsStr::new(AGENT_VARIABLE))
                && settings.signs_commits_inside()
                && !settings.signs_by_itself(&configured)
            {
                notices.extend(unallowed.notice());
            }
            return Ok(None);
        }

        match configured.zip(found) {
            Some((configured, Ok(public))) => {
                let is_shown = configured.show(&public, view, steps);
                settings.repeat_unseen((!is_shown).then_some(&public), environment);
            }
            Some((_, Err(unallowed))) if !lends_agent => notices.extend(unallowed.notice()),
            _ => {}
        }
        for key in &self.keys.allowed {
            key.label.name.show(&key.public, view, steps);
        }
        settings.use_ssh_keygen(environment);
        if grants_users_agent(view) {
            notices.push(
                "the policy also grants your whole SSH agent, and nothing limits or records what it signs"
                    .into(),
            );
        }
        if lends_agent {
            return Ok(None);
        }
        Ok(Some(self.open(view, steps, environment).step("open the socket for `git sign`")?))
    }

    /// Makes the socket among the control sockets, which no sandbox sees, and shows it to this one.
    fn open(
        self,
        view: &View,
        steps: &mut Vec<MountStep>,
        environment: &mut Environment,
    ) -> io::Result<SigningAgent> {
        let above = aee_files::control_directory(&view.places.home);
        aee_files::create_private(&above).map_err(|error| {
            io::Error::other(format!("{}: {error}; XDG_RUNTIME_DIR chooses another place", above.display()))
        })?;
        let directory = Scratch::new(&above.canonicalize()?)?;
        let path = directory.path.join("agent");
        let listener = aee_signing::listen(&path)?;
        if !supply_late(steps, Path::new(AGENT_SOCKET), MountKind::Socket(path)) {
            return Err(io::Error::other(format!("a rule has put something else at {AGENT_SOCKET}")));
        }
        environment.insert(AGENT_VARIABLE.into(), AGENT_SOCKET.into());
        let users_agent =
            std::env::var_os(AGENT_VARIABLE).map(PathBuf::from).filter(|path| path.is_absolute());
        // These programs are given the private key.
        let [agent, add] =
            ["ssh-agent", "ssh-add"].map(|name| find_outside(name, |path| view.could_plant(path)));
        let openssh = agent.zip(add).map(|(agent, add)| OpenSsh { agent, add });
        let signer = Signer::new(users_agent, openssh, &directory.path);
        let idle = Some(IdleAgent { listener, keys: self.keys, signer });
        Ok(SigningAgent { idle, _directory: directory })
    }
}

impl SigningAgent {
    /// Returns a line for each key that neither the user's agent nor a file can sign with now.
    pub fn problems(&self) -> Vec<String> {
        let Some(IdleAgent { keys, signer, .. }) = &self.idle else { return Vec::new() };
        let problem = |key: &aee_signing::Key<KeyLabel>| {
            Some(record::failure(&key.label, &signer.check(&key.public, key.private_file.as_deref()).err()?))
        };
        keys.allowed.iter().filter_map(problem).collect()
    }

    /// Starts the agent's thread, so init must have been forked already.
    pub fn start(&mut self, recorder: &Arc<Recorder>) -> io::Result<RunningAgent> {
        let IdleAgent { listener, keys, signer } = self.idle.take().ok_or(io::ErrorKind::NotFound)?;
        let recorder = SigningRecorder { recorder: Arc::clone(recorder) };
        Server::start(listener, keys.allowed, signer, move |event| recorder.record(event))
    }
}

/// Returns the `deny git sign` rules of a policy that grants the user's own agent, which signs with any key.
pub fn unenforced_denies(rules: &[SigningRule], view: &View) -> Vec<Unenforced> {
    let denies = rules.iter().filter(|rule| rule.effect == Effect::Deny && grants_users_agent(view));
    let reason = "the policy grants your whole SSH agent, which signs with any key that it has";
    denies.map(|rule| Unenforced { origin: rule.origin.clone(), reason: reason.to_owned() }).collect()
}

fn grants_users_agent(view: &View) -> bool {
    std::env::var_os(AGENT_VARIABLE).is_some_and(|path| is_granted(view, &path))
}

fn is_granted(view: &View, socket: &OsStr) -> bool {
    let socket = Path::new(socket);
    socket.is_absolute() && view.access(&aee_files::resolve(socket).path).contains(Access::SOCKET)
}
