"""Follows one running command: its pipes or terminal, its denials and its exit.

The shim hands over the descriptors, so no output passes through the control socket. One thread or task may
read while another writes, and any may signal or close. The descriptors stay open until neither uses them.
"""

from __future__ import annotations

import errno
import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from typing import Literal

from ._control import STANDARD_STREAMS, Connection, encode_message
from ._errors import Denied, Error, Unavailable, check_result
from ._steps import Steps, Wait, awaitable, blocking
from ._types import Denial, Json, Output, Result, from_json

DEFAULT_MAX_OUTPUT = 16 << 20
MAX_DENIALS = 100
READ_BYTES = 1 << 16
# After the exit, a pipe that a background process holds open is read for this long.
LINGER_SECONDS = 0.05
# No pipe holds more, by the kernel's default `pipe-max-size`.
MAX_PIPE_BYTES = 1 << 20
# A writer whose pipe is full looks this often whether the command has been closed.
STALLED_WRITE_SECONDS = 0.2


@dataclass
class _Stream:
    name: Literal["stdout", "stderr"]
    file: FileIO
    read_since_exit: int = 0


def as_bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data


class BaseProcess:
    """What `Process` and `AsyncProcess` share."""

    def __init__(self, connection: Connection, subject: str, *, has_stdin: bool, has_terminal: bool) -> None:
        if len(connection.files) != STANDARD_STREAMS:
            raise Error("the command's streams did not arrive; this process may have too many open files")
        self._connection = connection
        self._subject = subject
        self._has_terminal = has_terminal
        self._stdin, stdout, stderr = connection.files
        self._streams = [_Stream("stdout", stdout)]
        if not has_terminal:
            self._streams.append(_Stream("stderr", stderr))
        if not (has_stdin or has_terminal):
            self._stdin.close()
        self._unsent: memoryview | None = None
        self._events: deque[Output | Denial] = deque()
        self._denials: list[Denial] = []
        self._kept: dict[str, list[bytes]] = {"stdout": [], "stderr": []}
        self._sizes = {"stdout": 0, "stderr": 0}
        self._exit: Json | None = None
        self._linger_until = 0.0
        self._lock = threading.Lock()
        self._activities: set[str] = set()
        self._is_closed = False

    def signal(self, number: int) -> None:
        """Sends a signal to the command's process group, unless the command has ended."""
        if not 0 < number < signal.NSIG:
            raise ValueError(f"there is no signal {number}")
        self._send_event({"event": "signal", "number": int(number)})

    def resize(self, rows: int, columns: int) -> None:
        """Changes the size of the command's terminal."""
        self._send_event({"event": "resize", "rows": rows, "columns": columns})

    def close_stdin(self) -> None:
        """Ends standard input. A terminal's has no end, so write Ctrl-D to that."""
        with self._activity("writing"):
            self._stdin.close()

    def close(self) -> None:
        """Ends the command and all that it started, unless it has exited, and frees its descriptors."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                # This wakes a reader, and reaches the shim even if a forked child has the socket too.
                with suppress(OSError):
                    self._connection.socket.shutdown(socket.SHUT_RDWR)
            if not self._activities:
                self._connection.close()

    def _write(self, data: str | bytes) -> Steps[None]:
        """Writes all of `data` to standard input. Raises `BrokenPipeError` if nothing reads that any more."""
        with self._activity("writing"):
            if self._stdin.closed and not self._is_closed:
                raise ValueError("the command's standard input is not open")
            unsent = memoryview(as_bytes(data))
            while unsent := self._write_some(unsent):
                yield Wait(writable=[self._stdin.fileno()], seconds=STALLED_WRITE_SECONDS)

    def _read(self) -> Steps[Output | Denial | None]:
        """Returns the next output or denial, or `None` once the command has ended."""
        with self._activity("reading"):
            while not self._events:
                if self._exit is not None and not self._streams:
                    self.close()
                    self._raise_if_not_run(self._exit)
                    return None
                self._raise_if_closed()
                # The reply may have come with events behind it, for which no descriptor would wake us.
                self._receive_events()
                yield self._next_wait()
                self._raise_if_closed()
                self._feed()
                self._receive_events()
                self._streams = [stream for stream in self._streams if self._read_some(stream)]
            return self._events.popleft()

    def _wait(self, *, check: bool = False, max_output: int | None = DEFAULT_MAX_OUTPUT) -> Steps[Result]:
        """Waits for the command to end. The result has the output that has not been read."""
        while event := (yield from self._read()):
            if isinstance(event, Output):
                size = self._sizes[event.stream]
                self._sizes[event.stream] += len(event.data)
                if max_output is None:
                    self._kept[event.stream].append(event.data)
                elif size < max_output:
                    self._kept[event.stream].append(event.data[: max_output - size])
        assert self._exit is not None
        result = Result(
            status=self._exit["status"],
            stdout=b"".join(self._kept["stdout"]),
            stderr=b"".join(self._kept["stderr"]),
            timed_out=self._exit["timed_out"],
            truncated=max_output is not None and max(self._sizes.values()) > max_output,
            denials=tuple(self._denials),
            error=self._exit["error"],
        )
        if check:
            check_result(result)
        return result

    def _give(self, data: str | bytes) -> None:
        """Has the reader write `data` to standard input, and then close that."""
        self._unsent = memoryview(as_bytes(data))

    def _next_wait(self) -> Wait:
        pipes = [stream.file.fileno() for stream in self._streams]
        if self._exit is not None:
            return Wait(pipes, seconds=self._linger_until - time.monotonic() if pipes else 0)
        writable = [] if self._unsent is None else [self._stdin.fileno()]
        return Wait([self._connection.socket.fileno(), *pipes], writable, 0 if self._events else None)

    def _feed(self) -> None:
        if self._unsent is None:
            return
        try:
            self._unsent = self._write_some(self._unsent) or None
        except BrokenPipeError:
            # A command need not read all of its input.
            self._unsent = None
        if self._unsent is None:
            self._stdin.close()

    def _write_some(self, data: memoryview) -> memoryview:
        """Writes what fits, and returns the rest."""
        try:
            if self._exit is None and not self._is_closed:
                return data[self._stdin.write(data) or 0 :]
        except OSError as error:
            if not self._is_hang_up(error):
                raise
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))

    def _receive_events(self) -> None:
        while self._exit is None and (event := self._connection.receive()):
            if event["event"] == "exit":
                self._exit = event
                self._linger_until = time.monotonic() + LINGER_SECONDS
                # A script can start, and then fail because the policy hides its interpreter.
                if event["denial"] and not event["errno"]:
                    self._note(from_json(Denial, event["denial"]))
            elif event["event"] == "denial":
                self._note(from_json(Denial, event))

    def _note(self, denial: Denial) -> None:
        self._events.append(denial)
        others = [earlier for earlier in self._denials if earlier != denial]
        self._denials = [*others, denial][-MAX_DENIALS:]

    def _read_some(self, stream: _Stream) -> bool:
        """Queues what the stream holds, and returns whether to read it again.

        However slow the caller is, all that the stream held at the exit is read.
        """
        try:
            data = stream.file.read(READ_BYTES)
        except OSError as error:
            if not self._is_hang_up(error):
                raise
            return False
        if data == b"":
            return False
        if data:
            self._events.append(Output(stream.name, data))
        if self._exit is None:
            return True
        stream.read_since_exit += len(data or b"")
        may_hold_more = bool(data) and stream.read_since_exit < MAX_PIPE_BYTES
        return may_hold_more or time.monotonic() < self._linger_until

    def _is_hang_up(self, error: OSError) -> bool:
        """A terminal's master side gives EIO once no process has the other side open."""
        return self._has_terminal and error.errno == errno.EIO

    def _raise_if_not_run(self, exit: Json) -> None:
        if exit["errno"] and exit["denial"]:
            raise Denied(from_json(Denial, exit["denial"]), self._subject)
        if exit["errno"]:
            raise OSError(exit["errno"], os.strerror(exit["errno"]), self._subject)

    def _raise_if_closed(self) -> None:
        if self._is_closed:
            raise Unavailable("the command was closed before it ended")

    def _send_event(self, event: Json) -> None:
        with self._lock, suppress(ConnectionError):
            if not self._is_closed:
                self._connection.socket.sendall(encode_message(event), socket.MSG_NOSIGNAL)

    @contextmanager
    def _activity(self, name: Literal["reading", "writing"]) -> Iterator[None]:
        with self._lock:
            if name in self._activities:
                raise RuntimeError(f"another thread or task is already {name}")
            self._activities.add(name)
        try:
            yield
        finally:
            with self._lock:
                self._activities.remove(name)
                if self._is_closed and not self._activities:
                    self._connection.close()


class Process(BaseProcess):
    """A running command. Iterating gives its output and denials, and leaving a `with` block ends it."""

    read = blocking(BaseProcess._read)
    write = blocking(BaseProcess._write)
    wait = blocking(BaseProcess._wait)

    def __iter__(self) -> Iterator[Output | Denial]:
        while event := self.read():
            yield event

    def __enter__(self) -> Process:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncProcess(BaseProcess):
    """A `Process` for asyncio. Cancelling `read` or `wait` loses no output, and does not end the command."""

    read = awaitable(BaseProcess._read)
    write = awaitable(BaseProcess._write)
    wait = awaitable(BaseProcess._wait)

    async def __aiter__(self) -> AsyncIterator[Output | Denial]:
        while event := await self.read():
            yield event

    async def __aenter__(self) -> AsyncProcess:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
