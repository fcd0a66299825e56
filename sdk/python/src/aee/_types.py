"""Defines the values that the SDK returns, and reads them from the shim's JSON."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Json = dict[str, Any]
Word = str | bytes | os.PathLike[str] | os.PathLike[bytes]
HostPath = str | os.PathLike[str]


def from_json(kind: type[T], message: Json) -> T:
    """Builds a dataclass from a message, without the fields that later releases of the shim add."""
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in message.items() if name in names})


class Terminal(NamedTuple):
    """The size of a command's terminal."""

    rows: int = 24
    columns: int = 80


@dataclass(frozen=True)
class Denial:
    """A request that the policy refused."""

    request: str
    message: str
    rule: str
    """The `file:line` of the rule, or `default` if nothing allows the request."""
    would_allow: str | None = None
    """The narrowest statement that would allow it, if one can be added to the running sandbox."""


@dataclass(frozen=True)
class Output:
    """Some bytes that a command wrote. They may end in the middle of a line or a character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


@dataclass(frozen=True)
class Result:
    """How a command ended, and what it wrote."""

    status: int
    stdout: bytes
    stderr: bytes
    timed_out: bool
    truncated: bool
    """Whether a stream passed `max_output`, and only its start was kept."""
    denials: tuple[Denial, ...]
    """What was denied while the command ran. This includes the requests of other commands."""
    error: str | None
    """What the shim has to say of the ending, as when the sandbox ended under the command."""

    @property
    def ok(self) -> bool:
        return self.status == 0 and not self.timed_out

    @property
    def text(self) -> str:
        """Standard output as UTF-8, with U+FFFD for what is not."""
        return self.stdout.decode(errors="replace")


@dataclass(frozen=True)
class Limit:
    """How much of one limit is used, in bytes, CPUs, seconds or per cent, or as a count."""

    resource: str
    limit: float
    used: float | None
    rule: str


@dataclass(frozen=True)
class WaitingRequest:
    """A request that waits for `approve` or `reject`."""

    id: int
    request: str
    detail: str
    rule: str
    because: str | None
    seconds_left: float
    body: str
    would_allow: str | None


@dataclass(frozen=True)
class Status:
    """A running sandbox, as `aee-shim ps` shows it."""

    name: str
    pid: int
    state: Literal["running", "paused"]
    workspace: str
    copy_on_write: bool
    seconds: float
    policy_hash: str
    log: str | None
    commands: int
    """How many commands are running."""
    ports: dict[int, int]
    """The host's port for each port of an `allow listen`."""
    snapshots: list[str]
    labels: dict[str, str]
    """The request that gave each label which the sandbox holds."""
    limits: list[Limit]
    waiting: list[WaitingRequest]


def status_from_json(message: Json) -> Status:
    nested = {
        "ports": {port["inside"]: port["host"] for port in message["ports"]},
        "labels": {label["name"]: label["request"] for label in message["labels"]},
        "limits": [from_json(Limit, limit) for limit in message["limits"]],
        "waiting": [from_json(WaitingRequest, request) for request in message["waiting"]],
    }
    return from_json(Status, message | nested)


@dataclass(frozen=True)
class Change:
    """A path that differs between a layer and the workspace."""

    path: str
    change: Literal["added", "modified", "deleted"]
    type: str
    refused: str | None
    """Why `apply` refuses it, if it does."""


@dataclass(frozen=True)
class Applied:
    """How many changes `apply` made, and those that it kept in the layer."""

    count: int
    refused: list[Change]
