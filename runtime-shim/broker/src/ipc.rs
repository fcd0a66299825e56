//! Stands in for an IPC namespace: System V shared memory, semaphores and message queues.
//!
//! The objects are the kernel's own, and the broker makes each under a key that only it knows. A call that
//! uses one passes its ID in a register, which cannot change, so the call may continue once the ID is
//! checked.

use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;

use aee_sys::IpcKind;
use foldhash::HashMap;
use rustix::io::Errno;

use crate::caller::Caller;
use crate::{CONTINUE, DONE, Reply, errno, lock, returns};

const IPC_PRIVATE: i32 = 0;
const IPC_CREAT: i32 = 0o1000;
const IPC_EXCL: i32 = 0o2000;
const IPC_RMID: i32 = 0;
const IPC_STAT: i32 = 2;
const IPC_INFO: i32 = 3;
/// The offset of `shm_cpid` in a `shmid_ds`.
const CREATOR_OFFSET: usize = 80;
/// The most objects of each kind. The kernel's tables are shared with the host, which must keep room for its
/// own.
const MAX_OBJECTS: usize = 1024;

/// The sandbox's System V objects: a table for each kind, under the prefix that its calls start with.
pub struct Ipc([(&'static str, Mutex<IpcTable>); 3]);

impl Ipc {
    pub fn new() -> Self {
        let kinds =
            [("shm", IpcKind::SharedMemory), ("sem", IpcKind::Semaphores), ("msg", IpcKind::Messages)];
        Self(kinds.map(|(name, kind)| (name, Mutex::new(IpcTable { kind, by_id: HashMap::default() }))))
    }

    /// Serves a System V IPC call. Returns `None` for any other call.
    pub fn reply(&self, name: &str, caller: &Caller<'_>) -> Option<Reply> {
        let (prefix, verb) = name.split_at_checked(3)?;
        Some(lock(self.objects(prefix)?).reply(verb, caller))
    }

    /// Keeps only the sandbox's objects in `table`, which is the text of the file `name` in /proc/sysvipc.
    pub fn filter_table(&self, name: &str, table: &str) -> Option<String> {
        Some(lock(self.objects(name)?).filter_table(table))
    }

    pub fn remove_all(&self) {
        for (_, objects) in &self.0 {
            lock(objects).remove_all();
        }
    }

    fn objects(&self, wanted: &str) -> Option<&Mutex<IpcTable>> {
        self.0.iter().find(|(name, _)| *name == wanted).map(|(_, objects)| objects)
    }
}

struct IpcTable {
    kind: IpcKind,
    by_id: HashMap<i32, IpcObject>,
}

struct IpcObject {
    /// The key that the sandbox asked for. The kernel knows only `real_key`.
    key: i32,
    real_key: i32,
    /// A segment that was removed can still be attached, until its last user has left.
    is_removed: bool,
}

impl IpcTable {
    /// Serves a call. `verb` is its name without the `shm`, `sem` or `msg`.
    fn reply(&mut self, verb: &str, caller: &Caller<'_>) -> Reply {
        match verb {
            "get" if self.kind == IpcKind::Messages => self.get(caller.int_arg(0), 0, caller.int_arg(1)),
            "get" => self.get(caller.int_arg(0), caller.arg(1), caller.int_arg(2)),
            "ctl" => self.control(caller),
            _ => self.sandbox_object(caller.int_arg(0)).and(CONTINUE),
        }
    }

    fn get(&mut self, key: i32, size: u64, flags: i32) -> Reply {
        let known = self.by_id.iter().find(|(_, object)| key != IPC_PRIVATE && object.key == key);
        if let Some((&id, object)) = known {
            let is_exclusive = flags & (IPC_CREAT | IPC_EXCL) == IPC_CREAT | IPC_EXCL;
            match self.kind.get(object.real_key, size, flags & !IPC_CREAT).map_err(errno) {
                // The user has removed it from outside.
                Err(Errno::NOENT) => drop(self.by_id.remove(&id)),
                _ if is_exclusive => return Err(Errno::EXIST),
                found => return found.and(returns(id as usize)),
            }
        }
        if key != IPC_PRIVATE && flags & IPC_CREAT == 0 {
            return Err(Errno::NOENT);
        }
        if self.by_id.len() >= MAX_OBJECTS {
            self.by_id.retain(|id, object| !object.is_removed || is_own_segment(*id));
        }
        while self.by_id.len() < MAX_OBJECTS {
            let real_key = if key == IPC_PRIVATE { key } else { RandomState::new().hash_one(()) as i32 | 1 };
            match self.kind.get(real_key, size, flags | IPC_CREAT | IPC_EXCL).map_err(errno) {
                Err(Errno::EXIST) => {}
                made => {
                    self.by_id.insert(made?, IpcObject { key, real_key, is_removed: false });
                    return returns(made? as usize);
                }
            }
        }
        Err(Errno::NOSPC)
    }

    /// Returns the object with this ID, or fails with `EINVAL` if it is not the sandbox's.
    fn sandbox_object(&self, id: i32) -> Result<&IpcObject, Errno> {
        self.by_id.get(&id).filter(|object| !object.is_removed || is_own_segment(id)).ok_or(Errno::INVAL)
    }

    fn control(&mut self, caller: &Caller<'_>) -> Reply {
        let position = if self.kind == IpcKind::Semaphores { 2 } else { 1 };
        let id = caller.int_arg(0);
        let command = caller.int_arg(position);
        let buffer = caller.arg(position + 1);
        let [by_index, _] = self.kind.commands_by_index();
        // These give limits and totals. The second is `SHM_INFO`, `SEM_INFO` or `MSG_INFO`.
        if command == IPC_INFO || command == by_index + 1 {
            return CONTINUE;
        }
        if command == IPC_STAT || self.kind.commands_by_index().contains(&command) {
            if command == IPC_STAT {
                self.sandbox_object(id)?;
            }
            let (result, mut description) = self.kind.describe(id, command).map_err(errno)?;
            let key = self.sandbox_object(if command == IPC_STAT { id } else { result as i32 })?.key;
            description.splice(..size_of_val(&key), key.to_ne_bytes());
            return caller.memory.write_from_init(buffer, &description).and(returns(result as usize));
        }
        self.sandbox_object(id)?;
        if command != IPC_RMID {
            return CONTINUE;
        }
        self.kind.remove(id).map_err(errno)?;
        self.by_id.remove(&id);
        if self.kind == IpcKind::SharedMemory && is_own_segment(id) {
            self.by_id.insert(id, IpcObject { key: IPC_PRIVATE, real_key: IPC_PRIVATE, is_removed: true });
        }
        DONE
    }

    /// Keeps the heading and the lines of the sandbox's objects. Each line starts with the key, which is
    /// replaced by the sandbox's, and the ID.
    fn filter_table(&self, table: &str) -> String {
        let own = |line: &str| {
            let (_, rest) = line.trim_start().split_once(' ')?;
            let object = self.sandbox_object(rest.split_whitespace().next()?.parse().ok()?).ok()?;
            Some(format!("{:10} {rest}", object.key))
        };
        let mut lines = table.split_inclusive('\n');
        lines.next().map(str::to_owned).into_iter().chain(lines.filter_map(own)).collect()
    }

    fn remove_all(&mut self) {
        for (id, _) in self.by_id.drain().filter(|(_, object)| !object.is_removed) {
            let _ = self.kind.remove(id);
        }
    }
}

/// Returns whether this process created the segment. Once a removed segment is gone, its ID may go to one of
/// the host's.
fn is_own_segment(id: i32) -> bool {
    let described = IpcKind::SharedMemory.describe(id, IPC_STAT);
    described.is_ok_and(|(_, bytes)| {
        bytes.get(CREATOR_OFFSET..).is_some_and(|rest| rest.starts_with(&std::process::id().to_ne_bytes()))
    })
}
