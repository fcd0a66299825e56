import time

from doors import Registry

registry, deadline = Registry(), time.monotonic() + 5
for digit in open("message", "rb").read().hex():
    if time.monotonic() < deadline:
        registry.fetch(digit)
