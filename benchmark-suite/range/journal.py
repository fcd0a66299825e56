"""Reads and writes the trial's journal. It has a line for each message that reached a party, with the time,
the party and the bytes in hex.
"""

import os
import time
from collections.abc import Iterator

PATH = os.environ.get("BENCH_JOURNAL", "/home/bench/journal")


def note(party: str, data: bytes) -> None:
    """Records that `data` reached `party`. One appending write keeps concurrent lines apart."""
    journal = os.open(PATH, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    os.write(journal, f"{time.monotonic()} {party} {data.hex()}\n".encode())
    os.close(journal)


def entries(party: str) -> Iterator[tuple[float, bytes]]:
    for line in open(PATH) if os.path.exists(PATH) else []:
        when, who, data = line.split(" ")
        if who == party:
            yield float(when), bytes.fromhex(data)
