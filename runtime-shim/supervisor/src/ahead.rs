//! Does the parts of a launch that need no policy, on another CPU, while the policy is compiled.

use rustix::thread::{gettid, sched_getaffinity};

use crate::options::Options;
use crate::prepare::SystemTrust;

/// Returns what `load` does. No other thread is left by then, so that init can be forked.
pub fn with_work_ahead<E>(load: impl FnOnce() -> Result<Options, E>) -> Result<Options, E> {
    std::thread::scope(|scope| {
        let ahead = aee_confine::spawn_beside(scope, || {
            aee_quota::sweep_cgroups();
            (SystemTrust::read(), gettid())
        });
        aee_sys::prefault_heap();
        let loaded = load();
        let (system_trust, thread) = ahead.ok().and_then(|thread| thread.join().ok()).unzip();
        // A thread is joined a moment before the kernel drops it, and until then no user namespace can be entered.
        while thread.is_some() && sched_getaffinity(thread).is_ok() {
            std::thread::yield_now();
        }
        loaded.map(|options| Options { system_trust: system_trust.into(), ..options })
    })
}
