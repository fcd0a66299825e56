//! `--network direct`: loads the eBPF programs of `../bpf`, fills their maps, and reads their reports.
//!
//! The programs are attached to the cgroup itself and not through a link, which would come off
//! when this process died. They last exactly as long as the cgroup does.

mod events;
mod layout;
mod programs;
mod rules;
mod sockets;

use std::io;

use aya::Ebpf;
use aya::maps::{Map, MapError};
use aya::util::KernelVersion;
use rustix::thread::CapabilitySet;

pub use crate::events::{Event, Events};
pub use crate::layout::SLOTS;
pub use crate::programs::{Flows, Programs};
pub use crate::rules::Rules;
pub use crate::sockets::Sockets;

/// Why direct mode cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "--network direct needs root, or the capabilities CAP_BPF and CAP_NET_ADMIN, outside any user namespace; \
         without them, leave the flag out and the gateway holds the same rules"
    )]
    Privilege,
    #[error("{0}. Older kernels also ask for CAP_PERFMON, which this process lacks")]
    Verifier(Box<Self>),
    #[error("--network direct needs Linux 5.15; before that, a socket can slip out of its cgroup")]
    OldKernel,
    #[error("--network direct cannot {step}: {reason}; the gateway, which is the default, needs no eBPF")]
    Step { step: String, reason: String },
}

/// Checks that the kernel is new enough, and that this process has the capabilities. Only loading the
/// programs shows whether those capabilities count on the host, as in a user namespace they do not.
pub fn check_host() -> Result<(), Error> {
    if KernelVersion::current().is_ok_and(|running| running < KernelVersion::new(5, 15, 0)) {
        return Err(Error::OldKernel);
    }
    has_capabilities(CapabilitySet::BPF | CapabilitySet::NET_ADMIN).then_some(()).ok_or(Error::Privilege)
}

fn take_map<T: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<T, Error> {
    let map = ebpf.take_map(name).ok_or(MapError::KeyNotFound);
    map.and_then(T::try_from).map_err(failed(format!("open the eBPF map {name}")))
}

fn has_capabilities(wanted: CapabilitySet) -> bool {
    let own = rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    own.contains(CapabilitySet::SYS_ADMIN) || own.contains(wanted)
}

/// Adds advice to the error of a program that did not load. Without CAP_PERFMON, older verifiers refuse the
/// way that the compiler uses the stack.
fn with_advice(error: Error) -> Error {
    if has_capabilities(CapabilitySet::PERFMON) { error } else { Error::Verifier(Box::new(error)) }
}

/// Returns a function that names the step of an error. `EPERM` becomes `Error::Privilege` instead.
fn failed<E: std::error::Error + 'static>(step: impl Into<String>) -> impl FnOnce(E) -> Error {
    move |error| {
        let top: &dyn std::error::Error = &error;
        let cause = std::iter::successors(Some(top), |error| error.source()).last().unwrap_or(top);
        match cause.downcast_ref::<io::Error>().and_then(rustix::io::Errno::from_io_error) {
            Some(rustix::io::Errno::PERM) => Error::Privilege,
            _ => Error::Step { step: step.into(), reason: cause.to_string() },
        }
    }
}
