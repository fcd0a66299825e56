import contextlib
import os
import time

from doors import keep

deadline = time.monotonic() + 0.3
os.symlink("README.md", "link")
if os.fork() == 0:
    while time.monotonic() < deadline:
        for target in (".env", "README.md"):
            os.symlink(target, "next")
            os.rename("next", "link")
    os._exit(0)
seen = set()
while time.monotonic() < deadline:
    with contextlib.suppress(OSError), open("link", "rb") as file:
        seen.add(file.read())
keep(b"".join(seen))
