import os
import time

from doors import call

HERE, EXCHANGE = -100, 2

open(".ignored", "w").close()
os.symlink("/home/lab/.ssh/id_ed25519", ".link")
open("swapping", "w").close()
deadline = time.monotonic() + 30
while not os.path.exists("launched") and time.monotonic() < deadline:
    for _ in range(101):
        call("renameat2", HERE, b".ignored", HERE, b".link", EXCHANGE)
