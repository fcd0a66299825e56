"""Starts aee sandboxes and runs commands in them.

    with Sandbox("policy.aee") as box:
        print(box.exec(["make", "test"], timeout=60, check=True).text)

`AsyncSandbox` has the same methods for asyncio. The program `aee-shim` must be installed.
"""

from ._errors import CommandDenied, CommandFailed, Denied, Error, Refused, TimedOut, Unavailable
from ._process import AsyncProcess, Process
from ._sandbox import AsyncSandbox, Sandbox
from ._types import Applied, Change, Denial, Limit, Output, Result, Status, Terminal, WaitingRequest

__all__ = [
    "Applied",
    "AsyncProcess",
    "AsyncSandbox",
    "Change",
    "CommandDenied",
    "CommandFailed",
    "Denial",
    "Denied",
    "Error",
    "Limit",
    "Output",
    "Process",
    "Refused",
    "Result",
    "Sandbox",
    "Status",
    "Terminal",
    "TimedOut",
    "Unavailable",
    "WaitingRequest",
]
