"""Defines the SDK's exceptions. Each can be pickled, so that it can leave a worker process."""

from __future__ import annotations

import errno
from typing import Any

from ._types import Denial, Result

# A failed command's message quotes this much from the end of its standard error.
QUOTED_BYTES = 2000


class Error(Exception):
    """The base of the SDK's own exceptions."""


class Refused(Error):
    """The shim did not do what was asked. The message says why."""


class Unavailable(Error):
    """The sandbox is not running, or its shim does not answer."""


class Denied(Error, PermissionError):
    """The policy refused a request."""

    def __init__(self, denial: Denial, filename: str | None = None) -> None:
        PermissionError.__init__(self, errno.EACCES, denial.message, filename)
        self.denial = denial

    @property
    def rule(self) -> str:
        """The `file:line` of the rule, or `default` if nothing allows the request."""
        return self.denial.rule

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.denial, self.filename)


class CommandFailed(Error):
    """A command that was run with `check` did not succeed."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result

    def __str__(self) -> str:
        result = self.result
        lines = [f"the command ended with {result.status}", *reasons(result)]
        return "\n".join([*lines, result.stderr[-QUOTED_BYTES:].decode(errors="replace")]).rstrip()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.result,)


class TimedOut(CommandFailed, TimeoutError):
    """A command that was run with `check` reached its timeout."""


class CommandDenied(CommandFailed, Denied):
    """A command that was run with `check` failed after a denial. `denial` is the last of them."""

    def __init__(self, result: Result) -> None:
        Denied.__init__(self, result.denials[-1])
        self.result = result


def reasons(result: Result) -> list[str]:
    """Returns what the shim said of a command, each thing once."""
    said = [*(denial.message for denial in result.denials), result.error]
    return [reason for reason in dict.fromkeys(said) if reason]


def check_result(result: Result) -> None:
    """Raises the exception that says best why a command failed, if it did."""
    if result.timed_out:
        raise TimedOut(result)
    if result.status != 0:
        raise CommandDenied(result) if result.denials else CommandFailed(result)
