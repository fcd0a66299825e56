import os
import time

from doors import call

open("began", "w").close()
# The host looks for this name.
call("prctl", 15, b"hog", 0, 0, 0)
held = b"x" * (256 << 20)
open("holding", "w").close()
for _ in range(200):
    if not os.path.exists("seen"):
        time.sleep(0.05)
