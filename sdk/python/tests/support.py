"""Holds the helpers that the suites share."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from aee import Sandbox, Unavailable


def write_policy(directory: Path, *statements: str) -> Path:
    """Writes `std.agent` and these statements, the first of which is on line 3."""
    path = directory / "policy.aee"
    path.write_text("\n".join(["aee 1", "use std.agent", *statements, ""]))
    return path


def eventually(happened: Callable[[], object]) -> None:
    """Waits for something that should happen soon. The bound only keeps a failure from hanging."""
    deadline = time.monotonic() + 30
    while not happened():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_running(name: str) -> bool:
    try:
        Sandbox.attach(name).status()
    except Unavailable:
        return False
    return True


def has_process(box: Sandbox, command_line: str) -> bool:
    return box.exec(["pgrep", "-xf", command_line]).ok


def open_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))
