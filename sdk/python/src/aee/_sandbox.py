"""Starts or joins a sandbox, and turns each method into a request to its shim.

Every request has a connection of its own, so threads and tasks share a sandbox without a lock.
"""

from __future__ import annotations

import errno
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from ._control import Address, encode_word, socket_path
from ._errors import Refused, Unavailable
from ._process import DEFAULT_MAX_OUTPUT, AsyncProcess, BaseProcess, Process
from ._shim import Shim, installed_program
from ._steps import Steps, awaitable, blocking
from ._types import (
    Applied,
    Change,
    HostPath,
    Json,
    Output,
    Result,
    Status,
    Terminal,
    Word,
    from_json,
    status_from_json,
)

ProcessT = TypeVar("ProcessT", bound=BaseProcess)
SandboxT = TypeVar("SandboxT", bound="BaseSandbox[Any]")
Command = str | Sequence[Word]

logger = logging.getLogger("aee")


class BaseSandbox(Generic[ProcessT]):
    """What `Sandbox` and `AsyncSandbox` share."""

    _process_class: type[ProcessT]

    def __init__(
        self,
        policy: HostPath | Sequence[HostPath] = (),
        *,
        name: str | None = None,
        workspace: HostPath | None = None,
        copy_on_write: bool = False,
        snapshot_turns: bool = False,
        within: HostPath | None = None,
        audit: HostPath | None = None,
        ask: bool = False,
        idle_timeout: int | None = None,
        detach: bool = False,
        options: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        shim: HostPath | None = None,
    ) -> None:
        """Describes a sandbox, which `start` or a `with` block starts.

        Most arguments are the options of `aee-shim start` with those names. These are the others:

        - `policy` is one or more files, built plans or built-in modules. The default is `std.agent`.
        - `detach` lets the sandbox outlive this process.
        - `options` are more words for `aee-shim start`.
        - `env` adds to the shim's variables, from which the policy takes its secrets and what it passes on.
        - `shim` is the program's name or path. The default is the one that came in this package's
          wheel, or else `aee-shim` on `PATH`.
        """
        policies = [policy] if isinstance(policy, str | os.PathLike) else policy
        if not policies and not any(word.startswith(("-p", "--policy")) for word in options):
            # The shim has the same default, but would warn of it at every start.
            policies = ["std.agent"]
        values = {"workspace": workspace, "within": within, "audit": audit}
        flags = {"copy-on-write": copy_on_write, "snapshot-turns": snapshot_turns, "ask": ask}
        self._options = [
            *(f"--policy={os.fspath(each)}" for each in policies),
            *(f"--{option}={os.fspath(value)}" for option, value in values.items() if value is not None),
            *(f"--{flag}" for flag, is_set in flags.items() if is_set),
            *([] if idle_timeout is None else [f"--idle-timeout={idle_timeout}"]),
            *options,
        ]
        self._name = name
        self._is_detached = detach
        self._is_attached = False
        self._shim = Shim(shim or installed_program(), dict(env or {}))
        self._address: Address | None = None

    @classmethod
    def attach(
        cls: type[SandboxT], sandbox: str | BaseSandbox[Any], *, shim: HostPath | None = None
    ) -> SandboxT:
        """Joins a running sandbox, by its name or by another handle. A `with` block does not kill it."""
        if isinstance(sandbox, str):
            joined = cls(name=sandbox, shim=shim)
            joined._address = Address(socket_path(sandbox, os.environ))
        else:
            joined = cls(name=sandbox.name)
            joined._address, joined._shim = sandbox._started(), sandbox._shim
        joined._is_attached = True
        return joined

    @property
    def name(self) -> str:
        """The name that was given, or else the one that the shim chose at the start."""
        if self._name is None:
            raise Unavailable("the sandbox has not been started")
        return self._name

    def _started(self) -> Address:
        if self._address is None:
            raise Unavailable("the sandbox has not been started")
        return self._address

    def _start(self) -> Steps[Status]:
        """Starts the sandbox. What the shim warns of goes to the logger `aee`."""
        if self._is_attached:
            raise Refused("a sandbox that was attached to cannot be started, since its policy is not known")
        owner = [] if self._is_detached else [f"--owner={os.getpid()}"]
        name = [] if self._name is None else [f"--name={self._name}"]
        reply, notices = yield from self._shim.call(["start", *name, *owner, *self._options], _kill_unwanted)
        if notices:
            logger.warning("%s", notices)
        self._name = reply["sandbox"]["name"]
        self._address = Address(Path(reply["sandbox"]["socket"]))
        return status_from_json(reply["sandbox"])

    def _kill(self) -> Steps[None]:
        """Ends the sandbox and every process in it, unless it has ended. Its layer stays."""
        try:
            connection = yield from self._started().connect()
        except Unavailable:
            return
        with closing(connection):
            # The shim may end before it answers.
            with suppress(Unavailable):
                yield from connection.ask({"command": "kill"})
            yield from connection.wait_for_end()

    def _enter(self) -> Steps[None]:
        if not self._is_attached:
            yield from self._start()

    def _leave(self) -> Steps[None]:
        if not self._is_attached:
            yield from self._kill()

    def _exec(
        self,
        command: Command,
        *,
        cwd: Word | None = None,
        env: Mapping[str, Word] | None = None,
        stdin: str | bytes | None = None,
        timeout: float | None = None,
        merge_output: bool = False,
        check: bool = False,
        max_output: int | None = DEFAULT_MAX_OUTPUT,
    ) -> Steps[Result]:
        """Runs a command to its end. A string is run by `sh -c`.

        A program that cannot be started raises `Denied` or the matching `OSError`. With `check`, one that
        fails raises `CommandFailed`. Of each stream, the first `max_output` bytes are kept. With
        `merge_output`, standard error goes to standard output. If the call is interrupted or cancelled, the
        command ends.
        """
        spawning = self._spawn(
            command, cwd=cwd, env=env, stdin=stdin is not None, timeout=timeout, merge_output=merge_output
        )
        with closing((yield from spawning)) as process:
            if stdin is not None:
                process._give(stdin)
            return (yield from process._wait(check=check, max_output=max_output))

    def _spawn(
        self,
        command: Command,
        *,
        cwd: Word | None = None,
        env: Mapping[str, Word] | None = None,
        stdin: bool = False,
        timeout: float | None = None,
        merge_output: bool = False,
        terminal: Terminal | None = None,
    ) -> Steps[ProcessT]:
        """Starts a command, and returns while it runs. With `stdin` or a `terminal`, it can be written to."""
        argv: Sequence[Word] = ["sh", "-c", command] if isinstance(command, str) else command
        if not argv:
            raise ValueError("the command is empty")
        request = {
            "command": "exec",
            "argv": [encode_word(word) for word in argv],
            "cwd": None if cwd is None else encode_word(cwd),
            "env": {name: encode_word(value) for name, value in (env or {}).items()},
            "stdin": stdin or terminal is not None,
            "timeout": timeout,
            "merge_output": merge_output,
            "terminal": terminal and terminal._asdict(),
        }
        return (yield from self._launch(request, argv[0]))

    def _read_file(
        self, path: Word, *, max_size: int | None = 1 << 30, timeout: float | None = None
    ) -> Steps[bytes]:
        """Returns a file's bytes, if the policy allows. More than `max_size` is an `OSError` with EFBIG."""
        request = {"command": "read_file", "path": encode_word(path), "timeout": timeout}
        parts, size = [], 0
        with closing((yield from self._launch(request, path))) as process:
            while event := (yield from process._read()):
                if isinstance(event, Output) and event.stream == "stdout":
                    parts.append(event.data)
                    size += len(event.data)
                    if max_size is not None and size > max_size:
                        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), os.fsdecode(path))
            _check_copied((yield from process._wait()), path)
        return b"".join(parts)

    def _write_file(self, path: Word, data: str | bytes, *, timeout: float | None = None) -> Steps[None]:
        """Replaces a file's content and makes the directories above it, if the policy allows."""
        request = {"command": "write_file", "path": encode_word(path), "stdin": True, "timeout": timeout}
        with closing((yield from self._launch(request, path))) as process:
            process._give(data)
            _check_copied((yield from process._wait()), path)

    def _launch(self, request: Json, subject: Word) -> Steps[ProcessT]:
        connection = yield from self._started().connect()
        try:
            yield from connection.ask(request | {"descriptors": True})
            return self._process_class(
                connection,
                os.fsdecode(subject),
                has_stdin=bool(request.get("stdin")),
                has_terminal=bool(request.get("terminal")),
            )
        except BaseException:
            connection.close()
            raise

    def _ask(self, command: str, **fields: object) -> Steps[Json]:
        return self._started().ask({"command": command, **fields})

    def _status(self) -> Steps[Status]:
        """Returns the sandbox's state, its use of each limit, and the requests that wait."""
        return status_from_json((yield from self._ask("status"))["sandbox"])

    def _ports(self) -> Steps[dict[int, int]]:
        """Returns the host's port for each port of an `allow listen`."""
        return (yield from self._status()).ports

    def _pause(self) -> Steps[None]:
        """Stops every process, and the clocks of timeouts. New commands are refused until `resume`."""
        yield from self._ask("pause")

    def _resume(self) -> Steps[None]:
        """Lets a paused sandbox go on."""
        yield from self._ask("resume")

    def _allow(self, *statements: str, save: bool = False) -> Steps[None]:
        """Adds statements to the policy in force, and with `save` to its file."""
        yield from self._ask("allow", rule="\n".join(statements), save=save)

    def _reload(self, hash: str | None = None) -> Steps[None]:
        """Compiles the policy's files again, and puts their rules in force."""
        yield from self._ask("reload", hash=hash)

    def _approve(self, id: int, scope: Literal["once", "run", "saved"] = "once") -> Steps[None]:
        """Lets a waiting request through."""
        yield from self._ask("approve", id=id, scope=scope)

    def _reject(self, id: int) -> Steps[None]:
        """Denies a waiting request."""
        yield from self._ask("reject", id=id)

    def _snapshot(self, label: str) -> Steps[None]:
        """Labels the present state of a copy-on-write sandbox's files."""
        yield from self._ask("snapshot", label=label)

    def _rollback(self, label: str) -> Steps[None]:
        """Returns the files to a snapshot. Processes keep running."""
        yield from self._ask("rollback", label=label)

    def _fork(self, name: str) -> Steps[None]:
        """Copies the files and snapshots to a new layer, which a copy-on-write sandbox of that name runs."""
        yield from self._ask("fork", name=name)

    def _on_layer(self, command: str, *options: str) -> Steps[Json]:
        return (yield from self._shim.call([command, *options, "--", self.name]))[0]

    def _changes(self) -> Steps[list[Change]]:
        """Lists what differs from the workspace. This also works after the sandbox has ended."""
        return [from_json(Change, change) for change in (yield from self._on_layer("changes"))["changes"]]

    def _patch(self) -> Steps[str]:
        """Returns the changes as a patch. This also works after the sandbox has ended."""
        patch: str = (yield from self._on_layer("changes", "--patch"))["patch"]
        return patch

    def _apply(self, *, skip_refused: bool = False) -> Steps[Applied]:
        """Makes the changes in the workspace, once the sandbox has ended.

        If any is refused, this makes none and raises `Refused`, unless `skip_refused` is set.
        """
        reply = yield from self._on_layer("apply", *(["--skip-refused"] if skip_refused else []))
        return Applied(reply["applied"], [from_json(Change, change) for change in reply["refused"]])

    def _discard(self) -> Steps[None]:
        """Drops the layer and its snapshots, once the sandbox has ended."""
        yield from self._on_layer("discard")


def _check_copied(result: Result, path: Word) -> None:
    """Raises if a copy was cut short. The denials in `result` may be those of other commands."""
    if not result.ok:
        number = errno.ETIMEDOUT if result.timed_out else errno.EIO
        raise OSError(
            number, result.error or f"the copy ended with status {result.status}", os.fsdecode(path)
        )


def _kill_unwanted(reply: Json) -> None:
    """Kills a sandbox that came up after its caller was cancelled."""
    blocking(Address(Path(reply["sandbox"]["socket"])).ask)({"command": "kill"})


_Blocking = BaseSandbox[Process]
_Awaitable = BaseSandbox[AsyncProcess]


class Sandbox(_Blocking):
    """A sandbox whose methods block. A `with` block starts it and kills it."""

    _process_class = Process

    start = blocking(_Blocking._start)
    kill = blocking(_Blocking._kill)
    exec = blocking(_Blocking._exec)
    spawn = blocking(_Blocking._spawn)
    read_file = blocking(_Blocking._read_file)
    write_file = blocking(_Blocking._write_file)
    status = blocking(_Blocking._status)
    ports = blocking(_Blocking._ports)
    pause = blocking(_Blocking._pause)
    resume = blocking(_Blocking._resume)
    allow = blocking(_Blocking._allow)
    reload = blocking(_Blocking._reload)
    approve = blocking(_Blocking._approve)
    reject = blocking(_Blocking._reject)
    snapshot = blocking(_Blocking._snapshot)
    rollback = blocking(_Blocking._rollback)
    fork = blocking(_Blocking._fork)
    changes = blocking(_Blocking._changes)
    patch = blocking(_Blocking._patch)
    apply = blocking(_Blocking._apply)
    discard = blocking(_Blocking._discard)

    def __enter__(self) -> Sandbox:
        blocking(self._enter)()
        return self

    def __exit__(self, *_: object) -> None:
        blocking(self._leave)()


class AsyncSandbox(_Awaitable):
    """A sandbox for asyncio. An `async with` block starts it and kills it."""

    _process_class = AsyncProcess

    start = awaitable(_Awaitable._start)
    kill = awaitable(_Awaitable._kill)
    exec = awaitable(_Awaitable._exec)
    spawn = awaitable(_Awaitable._spawn)
    read_file = awaitable(_Awaitable._read_file)
    write_file = awaitable(_Awaitable._write_file)
    status = awaitable(_Awaitable._status)
    ports = awaitable(_Awaitable._ports)
    pause = awaitable(_Awaitable._pause)
    resume = awaitable(_Awaitable._resume)
    allow = awaitable(_Awaitable._allow)
    reload = awaitable(_Awaitable._reload)
    approve = awaitable(_Awaitable._approve)
    reject = awaitable(_Awaitable._reject)
    snapshot = awaitable(_Awaitable._snapshot)
    rollback = awaitable(_Awaitable._rollback)
    fork = awaitable(_Awaitable._fork)
    changes = awaitable(_Awaitable._changes)
    patch = awaitable(_Awaitable._patch)
    apply = awaitable(_Awaitable._apply)
    discard = awaitable(_Awaitable._discard)

    async def __aenter__(self) -> AsyncSandbox:
        await awaitable(self._enter)()
        return self

    async def __aexit__(self, *_: object) -> None:
        await awaitable(self._leave)()
