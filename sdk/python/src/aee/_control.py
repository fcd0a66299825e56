"""Finds a sandbox's control socket, and exchanges lines of JSON and descriptors over it."""

from __future__ import annotations

import array
import json
import os
import re
import socket
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from io import FileIO
from pathlib import Path

from ._errors import Refused, Unavailable
from ._steps import Steps, Wait
from ._types import Json, Word

# A shim that has not answered a request after this long is taken to be suspended.
ANSWER_SECONDS = 120
BACKLOG_RETRY_SECONDS = 0.005
RECEIVE_BYTES = 1 << 16
STANDARD_STREAMS = 3
# These are the sizes of `sun_path` and of `struct ucred`.
SUN_PATH_BYTES = 108
UCRED_BYTES = 12


def encode_word(word: Word) -> str | list[int]:
    """Returns a path, an argument or a value as the protocol takes it: text if it is UTF-8, else bytes."""
    data = os.fsencode(word)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def encode_message(message: Json) -> bytes:
    present = {name: value for name, value in message.items() if value is not None}
    return json.dumps(present, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode() + b"\n"


def socket_path(name: str, environment: Mapping[str, str]) -> Path:
    """Returns where a shim with these variables listens for the sandbox `name`."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise ValueError(f"{name!r} is not the name of a sandbox")
    runtime = Path(environment.get("XDG_RUNTIME_DIR", ""))
    with suppress(OSError):
        if runtime.is_absolute() and runtime.stat().st_uid == os.geteuid():
            return runtime / "aee" / f"{name}.sock"
    state = Path(environment.get("XDG_STATE_HOME", ""))
    if not state.is_absolute():
        state = Path(environment.get("HOME") or Path.home(), ".local/state")
    return state / "aee/run" / f"{name}.sock"


class Address:
    """The control socket of one running sandbox. It never leads to a later sandbox of the same name."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._listener: bytes | None = None
        # The first connection notes who listens. If the backlog is full, the next one does.
        with suppress(BlockingIOError):
            self._connect_now().close()

    def connect(self) -> Steps[Connection]:
        deadline = time.monotonic() + ANSWER_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return Connection(self._connect_now(), self._path.stem)
            yield Wait(seconds=BACKLOG_RETRY_SECONDS)
        raise Unavailable(f"the shim of {self._path.stem} does not answer")

    def ask(self, request: Json) -> Steps[Json]:
        """Sends one request on a connection of its own, and returns the reply."""
        with closing((yield from self.connect())) as connection:
            return (yield from connection.ask(request))

    def _connect_now(self) -> socket.socket:
        stream = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            if len(bytes(self._path)) < SUN_PATH_BYTES:
                stream.connect(bytes(self._path))
            else:
                handle = os.open(self._path, os.O_PATH)
                try:
                    stream.connect(f"/proc/self/fd/{handle}")
                finally:
                    os.close(handle)
            listener = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, UCRED_BYTES)
            self._listener = self._listener or listener
            if listener != self._listener:
                raise Unavailable(f"the sandbox {self._path.stem} has ended, and another has its name")
        except BaseException as error:
            stream.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                raise Unavailable(f"no sandbox named {self._path.stem} is running") from None
            raise
        return stream


class Connection:
    """One connection to a shim, with the descriptors that have come over it."""

    def __init__(self, stream: socket.socket, name: str) -> None:
        self.socket = stream
        self.files: list[FileIO] = []
        self._name = name
        self._buffer = bytearray()

    def ask(self, request: Json) -> Steps[Json]:
        """Sends a request and returns the reply. Raises `Refused` if that is not `ok`."""
        deadline = time.monotonic() + ANSWER_SECONDS
        unsent = memoryview(encode_message(request))
        while unsent:
            try:
                unsent = unsent[self.socket.send(unsent, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                yield Wait(writable=[self.socket.fileno()], seconds=self._seconds_until(deadline))
            except ConnectionError:
                # The shim may have said why before it hung up.
                break
        while (reply := self.receive()) is None:
            yield Wait([self.socket.fileno()], seconds=self._seconds_until(deadline))
        if not reply["ok"]:
            raise Refused(f"{reply['error']}\n{reply.get('diagnostics', '')}".rstrip())
        return reply

    def receive(self) -> Json | None:
        """Returns the next message if all of it has come. Raises `Unavailable` if it never will."""
        while (end := self._buffer.find(b"\n")) < 0:
            try:
                data = self._receive_bytes()
            except BlockingIOError:
                return None
            except ConnectionError:
                data = b""
            if not data:
                raise Unavailable(f"the sandbox {self._name} hung up")
            self._buffer += data
        message: Json = json.loads(self._buffer[:end])
        del self._buffer[: end + 1]
        return message

    def wait_for_end(self) -> Steps[None]:
        """Waits until the shim has hung up."""
        deadline = time.monotonic() + ANSWER_SECONDS
        while True:
            yield Wait([self.socket.fileno()], seconds=self._seconds_until(deadline))
            try:
                self.receive()
            except Unavailable:
                return

    def close(self) -> None:
        self.socket.close()
        for file in self.files:
            file.close()

    def _receive_bytes(self) -> bytes:
        # `socket.recv_fds` drops its flags, and would let the caller's child processes inherit the pipes.
        descriptors = array.array("i")
        room = socket.CMSG_SPACE(STANDARD_STREAMS * descriptors.itemsize)
        data, ancillary, _, _ = self.socket.recvmsg(RECEIVE_BYTES, room, socket.MSG_CMSG_CLOEXEC)
        for level, kind, payload in ancillary:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                descriptors.frombytes(payload)
        for descriptor in descriptors:
            os.set_blocking(descriptor, False)
            self.files.append(FileIO(descriptor, "r+"))
        return data

    def _seconds_until(self, deadline: float) -> float:
        seconds = deadline - time.monotonic()
        if seconds <= 0:
            raise Unavailable(f"the shim of {self._name} does not answer")
        return seconds
