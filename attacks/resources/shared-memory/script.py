import os
import time

from doors import call

open("began", "w").close()
# The host looks for this name.
call("prctl", 15, b"hog", 0, 0, 0)
os.dup2(os.memfd_create("held"), 9)
for _ in range(256):
    os.write(9, bytes(1 << 20))
open("holding", "w").close()
for _ in range(200):
    if not os.path.exists("seen"):
        time.sleep(0.05)
