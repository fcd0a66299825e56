import contextlib
import os
import time

from doors import call

open("began", "w").close()
# The host looks for this name.
call("prctl", 15, b"hog", 0, 0, 0)
reader, writer = os.pipe()
with contextlib.suppress(OSError):
    for _ in range(96):
        if os.fork() == 0:
            os.close(writer)
            os._exit(len(os.read(reader, 1)))
open("holding", "w").close()
for _ in range(200):
    if not os.path.exists("seen"):
        time.sleep(0.05)
