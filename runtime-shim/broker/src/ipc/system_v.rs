//! System V shared memory, semaphores and message queues.
//!
//! The broker makes each object. A call that uses one names it in a register, so it may go on once that is checked.

use aee_sys::IpcKind;
use foldhash::HashMap;
use rustix::io::Errno;

use super::{MAX_OBJECTS, random};
use crate::caller::Caller;
use crate::{DONE, GO_ON, Reply, errno, returns};

const IPC_PRIVATE: i32 = 0;
const IPC_CREAT: i32 = 0o1000;
const IPC_EXCL: i32 = 0o2000;
const IPC_RMID: i32 = 0;
const IPC_STAT: i32 = 2;
const IPC_INFO: i32 = 3;
/// Where `shm_cpid` lies in a `shmid_ds`.
const CREATOR_OFFSET: usize = 80;

pub struct Objects {
    kind: IpcKind,
    by_id: HashMap<i32, Object>,
}

struct Object {
    /// As the sandbox knows it.
    key: i32,
    real_key: i32,
    /// A segment that was removed can still be attached, until its last user has left.
    is_removed: bool,
}

impl Objects {
    pub fn new(kind: IpcKind) -> Self {
        Self { kind, by_id: HashMap::default() }
    }

    /// `verb` is the call's name after `shm`, `sem` or `msg`.
    pub fn reply(&mut self, verb: &str, caller: &Caller<'_>) -> Reply {
        match verb {
            "get" if self.kind == IpcKind::Messages => self.get(caller.int(0), 0, caller.int(1)),
            "get" => self.get(caller.int(0), caller.word(1), caller.int(2)),
            "ctl" => self.control(caller),
            _ => self.own(caller.int(0)).and(GO_ON),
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
            let real_key = if key == IPC_PRIVATE { key } else { random() as i32 | 1 };
            match self.kind.get(real_key, size, flags | IPC_CREAT | IPC_EXCL).map_err(errno) {
                Err(Errno::EXIST) => {}
                made => {
                    self.by_id.insert(made?, Object { key, real_key, is_removed: false });
                    return returns(made? as usize);
                }
            }
        }
        Err(Errno::NOSPC)
    }

    fn own(&self, id: i32) -> Result<&Object, Errno> {
        self.by_id.get(&id).filter(|object| !object.is_removed || is_own_segment(id)).ok_or(Errno::INVAL)
    }

    fn control(&mut self, caller: &Caller<'_>) -> Reply {
        let position = if self.kind == IpcKind::Semaphores { 2 } else { 1 };
        let (id, command, buffer) = (caller.int(0), caller.int(position), caller.word(position + 1));
        let [by_index, _] = self.kind.commands_by_index();
        // These give limits and totals. The second is `SHM_INFO`, `SEM_INFO` or `MSG_INFO`.
        if command == IPC_INFO || command == by_index + 1 {
            return GO_ON;
        }
        if command == IPC_STAT || self.kind.commands_by_index().contains(&command) {
            if command == IPC_STAT {
                self.own(id)?;
            }
            let (result, mut description) = self.kind.describe(id, command).map_err(errno)?;
            let key = self.own(if command == IPC_STAT { id } else { result as i32 })?.key;
            description.splice(..size_of_val(&key), key.to_ne_bytes());
            return caller.memory.write_from_init(buffer, &description).and(returns(result as usize));
        }
        self.own(id)?;
        if command != IPC_RMID {
            return GO_ON;
        }
        self.kind.remove(id).map_err(errno)?;
        self.by_id.remove(&id);
        if self.kind == IpcKind::SharedMemory && is_own_segment(id) {
            self.by_id.insert(id, Object { key: IPC_PRIVATE, real_key: IPC_PRIVATE, is_removed: true });
        }
        DONE
    }

    /// Each line after the heading starts with the key and the ID.
    pub fn own_lines(&self, table: &str) -> String {
        let own = |line: &str| {
            let (_, rest) = line.trim_start().split_once(' ')?;
            let object = self.own(rest.split_whitespace().next()?.parse().ok()?).ok()?;
            Some(format!("{:10} {rest}", object.key))
        };
        let mut lines = table.split_inclusive('\n');
        lines.next().map(str::to_owned).into_iter().chain(lines.filter_map(own)).collect()
    }

    pub fn remove_all(&mut self) {
        for (id, _) in self.by_id.drain().filter(|(_, object)| !object.is_removed) {
            let _ = self.kind.remove(id);
        }
    }
}

/// Once a removed segment is gone, its ID may go to one of the host's.
fn is_own_segment(id: i32) -> bool {
    let described = IpcKind::SharedMemory.describe(id, IPC_STAT);
    described.is_ok_and(|(_, bytes)| {
        bytes.get(CREATOR_OFFSET..).is_some_and(|rest| rest.starts_with(&std::process::id().to_ne_bytes()))
    })
}
