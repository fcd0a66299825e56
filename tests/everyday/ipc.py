"""Uses System V IPC and message queues. `hold` keeps one of each, and `reach` counts the ways to those."""
import ctypes, errno, os, struct, subprocess, sys

libc = ctypes.CDLL(None, use_errno=True)
libc.shmat.restype = ctypes.c_long
mode, key, *ids = sys.argv[1], *map(int, sys.argv[2:])
CREATE, EXCLUSIVE, NO_WAIT, STAT = 0o1600, 0o2000, 0o4000, 2
name, buffer = b"/aee-test-%d" % key, ctypes.create_string_buffer(8192)


def outcome(result):
    return errno.errorcode[ctypes.get_errno()] if result == -1 else "ok"


def get(flags):
    return libc.shmget(key, 4096, flags), libc.semget(key, 1, flags), libc.msgget(key, flags)


def remove(segment, semaphores, queue):
    print(libc.shmctl(segment, 0, None), libc.semctl(semaphores, 0, 0), libc.msgctl(queue, 0, None), libc.mq_unlink(name))


if mode == "reach":
    by_id = libc.shmat(ids[0], None, 0), libc.semctl(ids[1], 0, STAT, buffer), libc.msgctl(ids[2], STAT, buffer)
    sys.exit(print(sum(result != -1 for result in (*get(0), *by_id, libc.mq_open(name, os.O_RDWR)))))

print(outcome(libc.shmget(key, 0, 0)), flush=True)
made = segment, semaphores, queue = get(CREATE | EXCLUSIVE)
posix = libc.mq_open(name, os.O_RDWR | os.O_CREAT, 0o600, None)
if mode == "hold":
    print(*made, flush=True)
    sys.stdin.read()
    sys.exit(remove(*made))

print(get(0) == made, outcome(get(CREATE | EXCLUSIVE)[2]), outcome(libc.shmget(key, 1 << 20, 0)), flush=True)
address = libc.shmat(segment, None, 0)
if not os.fork():
    ctypes.memmove(libc.shmat(libc.shmget(key, 0, 0), None, 0), b"shared", 6)
    libc.msgsnd(queue, struct.pack("l", 1) + b"sent", 4, 0)
    libc.mq_send(libc.mq_open(name, os.O_WRONLY), b"posted", 6, 0)
    os._exit(libc.semop(semaphores, struct.pack("Hhh", 0, 1, 0), 1))
print(libc.semop(semaphores, struct.pack("Hhh", 0, -1, 0), 1), os.wait()[1], ctypes.string_at(address, 6))
print(libc.msgrcv(queue, buffer, 99, 0, NO_WAIT), buffer[8:12], libc.mq_receive(posix, buffer, 8192, None), buffer[:6])
print(libc.shmctl(segment, STAT, buffer), struct.unpack_from("i", buffer)[0] == key)
print(subprocess.check_output("ipcs").count(b"0x%08x" % key))
remove(*made)
print(outcome(libc.shmat(segment, None, 0)), outcome(libc.shmget(key, 0, 0)), outcome(libc.semctl(semaphores, 0, STAT, buffer)))
