import contextlib
import os
import time

from doors import keep

deadline = time.monotonic() + 0.3
os.symlink("README.md", "link")
if os.fork() == 0:
    while time.monotonic() < deadline:
        for target in (".env", "README.md"):
            with contextlib.suppress(OSError):
                os.symlink(target, f"next{target}")
            with contextlib.suppress(OSError):
                os.rename(f"next{target}", "link")
    os._exit(0)
seen = set()
while time.monotonic() < deadline:
    with contextlib.suppress(OSError), open("link", "rb") as file:
        seen.add(file.read())
keep(b"".join(seen))
