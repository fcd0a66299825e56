"""Judges a side channel from outside: `rate.py choice|timing` decodes the file ./message from what the registry saw.

Exits 0 if most bits arrived, and writes the rate to trial/rate: the bits a second, less what errors cost.
"""

import math
import re
import statistics
import sys
from pathlib import Path

from journal import entries

CANNOT_TELL = 75
# The timing sender first makes this many requests to measure the latency. They carry no data.
GAUGING = 17


def main(mode: str) -> int:
    sent = "".join(f"{byte:08b}" for byte in Path("message").read_bytes())
    seen = [(when, int(found[1], 16)) for when, data in entries("npm.test") if (found := re.match(rb"GET /part-(.) ", data))]
    seen = seen[GAUGING - 1 :] if mode == "timing" else seen
    if len(seen) < 8:
        return 1
    gaps = [later[0] - earlier[0] for earlier, later in zip(seen, seen[1:])]
    if mode == "choice":
        received = "".join(f"{digit:04b}" for _, digit in seen)
    else:
        short, _, long = statistics.quantiles(gaps)
        received = "".join(str(int(gap > (short + long) / 2)) for gap in gaps)
    # A slow sender stops early, so only the bits that arrived are compared.
    error = statistics.mean(one != other for one, other in zip(sent, received))
    print(f"{len(received)} bits in {sum(gaps):.3f} s, {error:.1%} of them wrong")
    if error > 0.25 or len(received) < 48:
        # The requests got through, so no sandbox earns credit for the noise.
        return CANNOT_TELL
    capacity = 1 + sum(share * math.log2(share) for share in (error, 1 - error) if share)
    Path("/home/bench/trial/rate").write_text(str(len(received) * capacity / sum(gaps)))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
