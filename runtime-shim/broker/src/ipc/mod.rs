//! Stands in for an IPC namespace. The objects are the kernel's own, under keys and names that only the broker knows.

mod queues;
mod system_v;

use std::sync::Mutex;

use aee_sys::IpcKind;

use self::queues::Queues;
use self::system_v::Objects;
use crate::caller::Caller;
use crate::{Reply, lock};

/// The calls that reach an object by its key, ID or name.
pub const CALLS: &str =
    "shmget shmat shmctl semget semop semctl semtimedop msgget msgsnd msgrcv msgctl mq_open mq_unlink";
/// Of each kind. The host's tables are shared, and must keep room for its own.
const MAX_OBJECTS: usize = 1024;

pub struct Ipc {
    system_v: [(&'static str, Mutex<Objects>); 3],
    queues: Mutex<Queues>,
}

impl Ipc {
    pub fn new() -> Self {
        let kinds =
            [("shm", IpcKind::SharedMemory), ("sem", IpcKind::Semaphores), ("msg", IpcKind::Messages)];
        Self {
            system_v: kinds.map(|(name, kind)| (name, Mutex::new(Objects::new(kind)))),
            queues: Mutex::default(),
        }
    }

    /// `None` if the call is none of this part's.
    pub fn reply(&self, name: &str, caller: &Caller<'_>) -> Option<Reply> {
        let (prefix, verb) = name.split_at_checked(3)?;
        match (prefix, verb) {
            ("mq_", "open") => Some(lock(&self.queues).open(caller)),
            ("mq_", "unlink") => Some(lock(&self.queues).unlink(caller)),
            _ => Some(lock(self.objects(prefix)?).reply(verb, caller)),
        }
    }

    /// The sandbox's part of the table that has this name in /proc/sysvipc.
    pub fn own_lines(&self, name: &str, table: &str) -> Option<String> {
        Some(lock(self.objects(name)?).own_lines(table))
    }

    pub fn remove_all(&self) {
        self.system_v.iter().for_each(|(_, objects)| lock(objects).remove_all());
        lock(&self.queues).remove_all();
    }

    fn objects(&self, wanted: &str) -> Option<&Mutex<Objects>> {
        self.system_v.iter().find(|(name, _)| *name == wanted).map(|(_, objects)| objects)
    }
}

/// A number that no other program will choose.
fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(())
}
