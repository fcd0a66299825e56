"""Lets the OpenAI Agents SDK run a `SandboxAgent` in a sandbox.

    config = RunConfig(sandbox=SandboxRunConfig(client=AeeSandboxClient("policy.aee")))

The manifest's root is the workspace, and is a directory of the host. In place of the framework's default
root, a session gets a temporary directory. The policy belongs to the client, so neither a manifest nor a
saved session can change it.
"""

from __future__ import annotations

import asyncio
import io
import os
import stat
import tarfile
import tempfile
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from agents.sandbox import errors
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import pty_types, tar_workspace
from agents.sandbox.session.base_sandbox_session import BaseSandboxSession
from agents.sandbox.session.dependencies import Dependencies
from agents.sandbox.session.manager import Instrumentation
from agents.sandbox.session.pty_output import collect_pty_output
from agents.sandbox.session.sandbox_client import BaseSandboxClient, BaseSandboxClientOptions
from agents.sandbox.session.sandbox_session import SandboxSession
from agents.sandbox.session.sandbox_session_state import SandboxSessionState
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from agents.sandbox.util.tar_utils import UnsafeTarMemberError

from .._errors import Denied, Error, Unavailable
from .._process import DEFAULT_MAX_OUTPUT, AsyncProcess
from .._sandbox import AsyncSandbox
from .._types import HostPath, Output, Terminal
from ._common import CANNOT_RUN, NOT_FOUND, explain_failure, remove_workspace

# Reading a named pipe would otherwise never end.
FILE_TIMEOUT_SECONDS = 600
# These are how long the framework's own backends wait for output where the caller does not say.
START_YIELD_SECONDS = 10.0
WRITE_YIELD_SECONDS = 0.25


class AeeSandboxClientOptions(BaseSandboxClientOptions):
    """The ports that `resolve_exposed_port` may be asked for. Each needs an `allow listen`."""

    type: Literal["aee"] = "aee"
    exposed_ports: tuple[int, ...] = ()


class AeeSessionState(SandboxSessionState):
    """What a session is resumed from."""

    type: Literal["aee"] = "aee"
    is_root_temporary: bool = False


class _InteractiveCommand:
    """A command that outlives one tool call. Its output is kept until the model asks for it."""

    def __init__(self, process: AsyncProcess, has_terminal: bool) -> None:
        self.process = process
        self.has_terminal = has_terminal
        self.chunks: deque[bytes] = deque()
        self.chunks_lock = asyncio.Lock()
        self.write_lock = asyncio.Lock()
        self.changed = asyncio.Event()
        self._unread_bytes = 0
        self.exit_code = asyncio.create_task(self._follow())
        self.exit_code.add_done_callback(lambda _: self.changed.set())

    async def _follow(self) -> int:
        try:
            async with self.process:
                async for event in self.process:
                    if isinstance(event, Output):
                        self._keep(event.data)
                result = await self.process.wait()
        except (OSError, Error) as error:
            self.chunks.append(_describe(error).encode())
            return _status_for(error)
        if notes := explain_failure(result):
            self.chunks.append(notes.encode())
        return result.status

    def _keep(self, data: bytes) -> None:
        """Adds output, and drops the oldest if the model leaves too much unread."""
        self._unread_bytes = len(data) + (self._unread_bytes if self.chunks else 0)
        self.chunks.append(data)
        while self._unread_bytes > DEFAULT_MAX_OUTPUT and len(self.chunks) > 1:
            self._unread_bytes -= len(self.chunks.popleft())
        self.changed.set()


class AeeSandboxSession(BaseSandboxSession):
    """One sandbox, in which every command and file operation of the framework runs."""

    state: AeeSessionState

    def __init__(self, state: AeeSessionState, new_sandbox: Callable[..., AsyncSandbox]) -> None:
        self.state = state
        self._new_sandbox = new_sandbox
        self._name = f"agents-{state.session_id.hex}"
        self.sandbox = new_sandbox(name=self._name)
        self._interactive: dict[int, _InteractiveCommand] = {}
        with suppress(Unavailable):
            self.sandbox = AsyncSandbox.attach(self._name)

    async def _ensure_backend_started(self) -> None:
        root = self.state.manifest.root
        if any(grant.host_path is not None for grant in self.state.manifest.extra_path_grants):
            raise ValueError("an aee sandbox shows a path only where it is; grant it in the policy")
        self._set_start_state_preserved(self.state.workspace_root_ready and os.path.isdir(root))
        if not await self.running():
            os.makedirs(root, mode=stat.S_IRWXU, exist_ok=True)
            if self.state.is_root_temporary and os.lstat(root).st_uid != os.geteuid():
                raise PermissionError(f"another user has taken the temporary workspace {root}")
            self.sandbox = self._new_sandbox(name=self._name, workspace=root)
            await self.sandbox.start()

    async def _shutdown_backend(self) -> None:
        await self.sandbox.kill()

    async def running(self) -> bool:
        try:
            await self.sandbox.status()
        except Unavailable:
            return False
        return True

    def _prepare_exec_command(
        self, *command: str | Path, shell: bool | list[str], user: str | User | None
    ) -> list[str]:
        _check_user(user)
        return super()._prepare_exec_command(*command, shell=shell, user=None)

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        manifest = self.state.manifest
        env = await manifest.environment.resolve()
        try:
            result = await self.sandbox.exec(command, cwd=manifest.root, env=env, timeout=timeout)
        except OSError as error:
            return ExecResult(stdout=b"", stderr=_describe(error).encode(), exit_code=_status_for(error))
        except Error as error:
            raise errors.ExecTransportError(command=command, message=str(error), cause=error) from error
        if result.timed_out:
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        notes = explain_failure(result) + ("aee: the output was cut short\n" if result.truncated else "")
        return ExecResult(
            stdout=result.stdout, stderr=result.stderr + notes.encode(), exit_code=result.status
        )

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=user)
        manifest = self.state.manifest
        env = await manifest.environment.resolve()
        try:
            process = await self.sandbox.spawn(
                argv, cwd=manifest.root, env=env, timeout=timeout, terminal=Terminal() if tty else None
            )
        except Error as error:
            raise errors.ExecTransportError(command=argv, message=str(error), cause=error) from error
        if len(self._interactive) >= pty_types.PTY_PROCESSES_MAX:
            # One that has ended makes room, or else the one that was used longest ago.
            pruned = max(self._interactive, key=lambda each: self._interactive[each].exit_code.done())
            self._interactive.pop(pruned).process.close()
        process_id = pty_types.allocate_pty_process_id(set(self._interactive))
        self._interactive[process_id] = started = _InteractiveCommand(process, tty)
        seconds = START_YIELD_SECONDS if yield_time_s is None else yield_time_s
        milliseconds = pty_types.clamp_pty_yield_time_ms(int(seconds * 1000))
        try:
            return await self._collect(process_id, started, milliseconds, max_output_tokens)
        except asyncio.CancelledError:
            # The model never learns its number, so nothing else would end it.
            self._interactive.pop(process_id, None)
            process.close()
            raise

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        command = self._resolve_pty_session_entry(pty_processes=self._interactive, session_id=session_id)
        self._interactive[session_id] = self._interactive.pop(session_id)
        if chars and not command.has_terminal:
            # The framework knows this error by its text.
            raise RuntimeError("stdin is not available for this process")
        if chars:
            async with command.write_lock:
                with suppress(BrokenPipeError):
                    await command.process.write(chars)
        seconds = WRITE_YIELD_SECONDS if yield_time_s is None else yield_time_s
        milliseconds = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int(seconds * 1000), input_empty=not chars
        )
        return await self._collect(session_id, command, milliseconds, max_output_tokens)

    async def _collect(
        self, process_id: int, command: _InteractiveCommand, milliseconds: int, max_tokens: int | None
    ) -> pty_types.PtyExecUpdate:
        output, tokens, has_ended = await collect_pty_output(
            output_chunks=command.chunks,
            output_lock=command.chunks_lock,
            output_notify=command.changed,
            is_done=command.exit_code.done,
            yield_time_ms=milliseconds,
            max_output_tokens=max_tokens,
        )
        if not has_ended:
            return pty_types.PtyExecUpdate(process_id, output, None, tokens)
        self._interactive.pop(process_id, None)
        return pty_types.PtyExecUpdate(None, output, command.exit_code.result(), tokens)

    async def pty_terminate_all(self) -> None:
        commands = list(self._interactive.values())
        self._interactive.clear()
        for command in commands:
            command.process.close()
        await asyncio.gather(*(command.exit_code for command in commands))

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        ports = await self.sandbox.ports()
        if port not in ports:
            raise errors.ExposedPortUnavailableError(
                port=port,
                exposed_ports=self.state.exposed_ports,
                reason="backend_unavailable",
                context={"detail": f"the policy has no `allow listen {port}`"},
            )
        return ExposedPortEndpoint(host="127.0.0.1", port=ports[port])

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        _check_user(user)
        target = await self._validate_path_access(path)
        try:
            return io.BytesIO(await self.sandbox.read_file(target, timeout=FILE_TIMEOUT_SECONDS))
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except (OSError, Error) as error:
            raise errors.WorkspaceArchiveReadError(path=path, context=_context(error), cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        _check_user(user)
        content = coerce_write_payload(path=path, data=data).stream.read()
        target = await self._validate_path_access(path, for_write=True)
        try:
            await self.sandbox.write_file(target, content, timeout=FILE_TIMEOUT_SECONDS)
        except (OSError, Error) as error:
            raise _write_error(path, error) from error

    async def persist_workspace(self) -> io.IOBase:
        root = self._workspace_root_path()
        script = " ".join(["tar", *tar_workspace.workspace_tar_exclude_args(self), "-cf - ."])
        try:
            result = await self.sandbox.exec(script, cwd=root, check=True, max_output=None)
        except (OSError, Error) as error:
            raise errors.WorkspaceArchiveReadError(path=root, context=_context(error), cause=error) from error
        return io.BytesIO(result.stdout)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = self._workspace_root_path()
        archive = coerce_write_payload(path=root, data=data).stream.read()
        mounts = self._mount_relpaths_within_workspace()
        try:
            if tar_workspace.validate_workspace_tar_for_extraction(archive, protected=mounts):
                await self.sandbox.exec(
                    ["tar", "--no-same-owner", "-xf", "-"], cwd=root, stdin=archive, check=True
                )
        except (OSError, Error, UnsafeTarMemberError, tarfile.TarError) as error:
            raise _write_error(root, error) from error


class AeeSandboxClient(BaseSandboxClient[AeeSandboxClientOptions | None]):
    """Makes sessions under one policy. `options` are more words for `aee-shim start`."""

    backend_id = "aee"
    supports_default_options = True

    def __init__(
        self,
        policy: HostPath | Sequence[HostPath] = (),
        *,
        options: Sequence[str] = (),
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
    ) -> None:
        self._new_sandbox = partial(AsyncSandbox, policy, options=options)
        self._instrumentation = instrumentation or Instrumentation()
        self._dependencies = dependencies

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: AeeSandboxClientOptions | None = None,
    ) -> SandboxSession:
        manifest = self._validate_manifest_for_create(manifest or Manifest())
        session_id = uuid.uuid4()
        resolved_snapshot = resolve_snapshot(snapshot, str(session_id))
        is_root_temporary = manifest.root == Manifest().root
        if is_root_temporary:
            root = os.path.realpath(tempfile.mkdtemp(prefix="aee-agents-"))
            manifest = manifest.model_copy(update={"root": root}, deep=True)
        state = AeeSessionState(
            session_id=session_id,
            manifest=manifest,
            snapshot=resolved_snapshot,
            exposed_ports=options.exposed_ports if options else (),
            is_root_temporary=is_root_temporary,
        )
        return await self.resume(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, AeeSessionState):
            raise TypeError(f"this is the state of a {state.type} session, not of an aee session")
        state.assert_path_grants_rebound()
        session = AeeSandboxSession(state, self._new_sandbox)
        return self._wrap_session(session, instrumentation=self._instrumentation)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        inner = session._inner
        if not isinstance(inner, AeeSandboxSession):
            raise TypeError("this is not an aee session")
        await inner.shutdown()
        if inner.state.is_root_temporary:
            await asyncio.to_thread(remove_workspace, inner.state.manifest.root)
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, AeeSessionState)


def _check_user(user: str | User | None) -> None:
    if user is not None:
        raise ValueError("an aee sandbox has only the user who started it")


def _describe(error: Exception) -> str:
    return f"aee: {error.denial.message if isinstance(error, Denied) else error}\n"


def _status_for(error: Exception) -> int:
    return NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN


def _context(error: Exception) -> dict[str, str]:
    return {"reason": str(error)} | ({"rule": error.rule} if isinstance(error, Denied) else {})


def _write_error(path: Path, error: Exception) -> Exception:
    message = f"cannot write {path}: {error}"
    return errors.WorkspaceArchiveWriteError(path=path, context=_context(error), cause=error, message=message)
