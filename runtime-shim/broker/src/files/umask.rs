//! Creates files under the caller's umask.
//!
//! The broker sets its own umask and lets the kernel apply it, since a default ACL takes the umask's place.

use std::sync::{Mutex, PoisonError, RwLock};

use foldhash::HashMap;
use rustix::fs::Mode;
use rustix::io::Errno;

use super::ACCESSPERMS;
use crate::caller::Caller;
use crate::procfs::{procfs_field, read_thread_file};
use crate::{CONTINUE, Reply, lock};

/// Keeps track of the callers' umasks, and of the broker's.
pub struct Umasks {
    /// The broker's own umask, which its threads share.
    current: RwLock<Mode>,
    known: Mutex<KnownUmasks>,
    /// Whether each call of `umask` and each exit is seen, so that a thread's mask can be cached.
    may_cache: bool,
}

struct KnownUmasks {
    /// The mask of every thread, until one sets another.
    common: Option<Mode>,
    by_thread: HashMap<u32, Mode>,
    /// The masks of the `umask` calls that were allowed to continue, and have not been seen to take effect.
    under_way: HashMap<u32, Mode>,
}

impl Umasks {
    pub fn new(sees_changes: bool, sees_exits: bool) -> Self {
        let inherited = rustix::process::umask(Mode::empty());
        rustix::process::umask(inherited);
        let known = KnownUmasks {
            common: sees_changes.then_some(inherited),
            by_thread: HashMap::default(),
            under_way: HashMap::default(),
        };
        Self {
            current: RwLock::new(inherited),
            known: Mutex::new(known),
            may_cache: sees_changes && sees_exits,
        }
    }

    /// Serves `umask`: drops what the call makes stale, and lets it continue.
    pub fn note_change(&self, caller: &Caller<'_>) -> Reply {
        let mut known = lock(&self.known);
        let mask = Mode::from_raw_mode(caller.arg(0) as u32 & ACCESSPERMS);
        known.common.take_if(|common| *common != mask);
        known.by_thread.clear();
        if self.may_cache {
            known.under_way.insert(caller.call.thread, mask);
        }
        CONTINUE
    }

    pub fn forget(&self, thread: u32) {
        let mut known = lock(&self.known);
        known.by_thread.remove(&thread);
        known.under_way.remove(&thread);
    }

    pub fn mask_of(&self, thread: u32) -> Result<Mode, Errno> {
        let read = |thread| {
            procfs_field(&read_thread_file(thread, "status").ok()?, "Umask:", 8)
                .map(|mask| Mode::from_raw_mode(mask as u32))
        };
        let mut known = lock(&self.known);
        if let Some(mask) = known.common.or_else(|| known.by_thread.get(&thread).copied()) {
            return Ok(mask);
        }
        known
            .under_way
            .retain(|other, wanted| *other != thread && read(*other).is_some_and(|mask| mask != *wanted));
        let mask = read(thread).ok_or(Errno::SRCH)?;
        if self.may_cache && known.under_way.is_empty() {
            known.by_thread.insert(thread, mask);
        }
        Ok(mask)
    }

    /// Runs `create` under the thread's umask. It holds a lock meanwhile, so `create` must not block for
    /// long.
    pub fn apply<T>(&self, thread: u32, create: impl FnOnce() -> T) -> Result<T, Errno> {
        let wanted = self.mask_of(thread)?;
        let current = self.current.read().unwrap_or_else(PoisonError::into_inner);
        if *current == wanted {
            return Ok(create());
        }
        drop(current);
        let mut current = self.current.write().unwrap_or_else(PoisonError::into_inner);
        *current = wanted;
        rustix::process::umask(wanted);
        Ok(create())
    }
}
