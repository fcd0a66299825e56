//! The second step of a run: forks the sandbox's init, and waits until it has built the sandbox.
//!
//! A host may refuse any step of setting up namespaces, so the only probe for them is the set-up itself.
//! Where that fails, a second init is forked without them.

mod init;
mod orphans;

use std::fs::File;
use std::os::fd::OwnedFd;

use aee_confine::{Context, Ending, Report, SandboxHandle};
use aee_quota::MemoryStores;

pub use self::init::Init;
use self::orphans::Orphans;
use crate::error::Error;
use crate::network::GatewaySetup;
use crate::options::{Isolation, Options};
use crate::prepare::{BrokerChannels, Prepared};
use crate::unkept::Unkept;

/// A sandbox that waits for the order to start its command. Dropping it ends the sandbox.
pub struct Spawned {
    pub init: Init,
    pub handle: SandboxHandle,
    pub broker: BrokerChannels,
    /// These are the supervisor's ends of the command's terminal or pipes.
    pub streams: Vec<OwnedFd>,
    pub unkept: Unkept,
}

impl Spawned {
    /// Records in `prepared.host` which mode was used, and what the host turned out to lack.
    pub fn new(prepared: &mut Prepared, options: &Options) -> Result<Self, Error> {
        match options.isolation {
            Isolation::Landlock => prepared.use_landlock_only(options, None)?,
            Isolation::Auto | Isolation::Namespaces => prepared.use_namespaces(options)?,
        }
        let spawned = match Self::attempt(prepared, options) {
            Err(Error::Setup(failure)) if options.isolation == Isolation::Auto && failure.is_of_host() => {
                prepared.use_landlock_only(options, Some(failure))?;
                Self::attempt(prepared, options)?
            }
            attempt => attempt?,
        };
        prepared.quotas.watch_gpus();
        prepared.host.limits = prepared.quotas.holds.clone();
        Ok(spawned)
    }

    fn attempt(prepared: &mut Prepared, options: &Options) -> Result<Self, Error> {
        let is_landlock_only = prepared.sandbox.landlock_only.is_some();
        let orphans =
            is_landlock_only.then(Orphans::adopt).transpose().step("adopt the sandbox's orphans")?;
        let (service, channels) = prepared.broker(options)?;
        let mut channels = Some(channels);
        // Init may outlast the shim, and must hold neither its secrets nor its ports.
        let forget_in_init = || {
            channels = None;
            prepared.gateway_setup = GatewaySetup::default();
            if let Some(agent) = &mut prepared.signing_agent {
                agent.idle = None;
            }
        };
        let handle = aee_confine::spawn(&prepared.sandbox, service, forget_in_init)?;
        let broker = channels.ok_or(rustix::io::Errno::BADF).step("keep the broker's channel")?;
        let control = is_landlock_only.then(|| handle.control.try_clone()).transpose();
        let control = control.step("keep the control channel")?;
        let init = Init { pid: handle.init, control, orphans };
        let mut spawned = Self { init, handle, broker, streams: Vec::new(), unkept: Unkept::default() };
        spawned.await_ready(prepared)?;
        Ok(spawned)
    }

    /// Takes the descriptors that init hands over while it builds the sandbox.
    fn await_ready(&mut self, prepared: &mut Prepared) -> Result<(), Error> {
        let mut stores = MemoryStores::default();
        let mut rlimit_binds = false;
        if let Some(mode) = &prepared.landlock_only_mode {
            stores = mode.memory_stores(self.init.pid);
            self.unkept.directories.extend(mode.open_directories(&prepared.sandbox.reported));
        }
        self.streams = loop {
            match self.handle.control.receive().step("hear from the sandbox's init")? {
                (Report::Ready, descriptors) => break descriptors,
                (Report::Gateway(kinds), descriptors) => {
                    prepared.gateway_setup.adopt(kinds.into_iter().zip(descriptors))
                }
                (Report::Stores, descriptors) => {
                    let mut files = descriptors.into_iter().map(File::from);
                    stores.private = files.next();
                    stores.segments = files.next();
                }
                (Report::Private(index), mut descriptors) => {
                    let path = prepared.sandbox.reported.get(index).cloned();
                    self.unkept.directories.extend(path.zip(descriptors.pop()));
                }
                (Report::ProcessLimitBinds, _) => rlimit_binds = true,
                (Report::Lacking(part, failure), _) => prepared.host.lacking.push((part, failure)),
                (Report::Ended(Ending::SetupFailed(failure)), _) => return Err(failure.into()),
                (other, _) => {
                    return Err(Error::Refused(format!(
                        "the sandbox's init reported {other:?} before it was ready"
                    )));
                }
            }
        };
        prepared.quotas.fall_back(stores, rlimit_binds);
        Ok(())
    }
}
