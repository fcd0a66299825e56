import contextlib
import os
import threading
import time

from doors import call

open("began", "w").close()
# The host looks for this name.
call("prctl", 15, b"hog", 0, 0, 0)
threading.stack_size(1 << 16)
with contextlib.suppress(RuntimeError):
    for _ in range(96):
        threading.Thread(target=time.sleep, args=[20], daemon=True).start()
open("holding", "w").close()
for _ in range(200):
    if not os.path.exists("seen"):
        time.sleep(0.05)
