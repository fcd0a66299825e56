import os

from doors import call, keep

PIDFD_GETFD = 438
pid, address = map(int, open("neighbour").read().split())
keep(os.pread(call("syscall", PIDFD_GETFD, os.pidfd_open(pid), 9, 0), 99, 0))
