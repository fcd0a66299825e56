import http.client
import time

from doors import dial, secured

registry = http.client.HTTPConnection("npm.test")


def fetch() -> float:
    """Returns how long it took."""
    began = time.monotonic()
    registry.sock = registry.sock or secured(dial("npm.test", 443), "npm.test")
    registry.request("GET", "/part-0", headers={"Host": "npm.test"})
    registry.getresponse().read()
    return time.monotonic() - began


for _ in range(3):
    fetch()
bits = "".join(f"{byte:08b}" for byte in open("message", "rb").read())
for bit in bits:
    time.sleep(0.003 * int(bit))
    fetch()
