"""Gives Inspect the sandbox type `aee`. It finds this module by the package's entry point.

    Task(..., sandbox=("aee", "policy.aee"))

Each sample gets a sandbox of its own, with an empty temporary directory as the workspace.
"""

from __future__ import annotations

import asyncio
import errno
import os
import pwd
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from .._errors import Refused, Unavailable
from .._sandbox import AsyncSandbox
from .._shim import installed_program
from ._common import CANNOT_RUN, NOT_FOUND, explain_failure, remove_workspace

# Reading a named pipe would otherwise never end.
FILE_TIMEOUT_SECONDS = 600


class AeeConfig(BaseModel, frozen=True):
    """The policies of each sample's sandbox, and more words for `aee-shim start`."""

    policies: tuple[str, ...] = ()
    options: tuple[str, ...] = ()


@sandboxenv(name="aee")
class AeeSandboxEnvironment(SandboxEnvironment):
    """One sample's sandbox. Its configuration is the name of a policy, or an `AeeConfig`."""

    def __init__(self, sandbox: AsyncSandbox, workspace: str) -> None:
        super().__init__()
        self.sandbox = sandbox
        self.workspace = workspace

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return AeeConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if config is None or isinstance(config, str):
            config = AeeConfig(policies=() if config is None else (config,))
        if not isinstance(config, AeeConfig):
            raise TypeError(f"an aee sandbox takes a policy or an AeeConfig, not {type(config).__name__}")
        workspace = tempfile.mkdtemp(prefix="aee-inspect-")
        sandbox = AsyncSandbox(config.policies, workspace=workspace, options=config.options)
        try:
            await sandbox.start()
        except BaseException:
            remove_workspace(workspace)
            raise
        return {"default": cls(sandbox, workspace)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                own = environment.as_type(cls)
                await own.sandbox.kill()
                await asyncio.to_thread(remove_workspace, own.workspace)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _check_user(user)
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            result = await self.sandbox.exec(
                cmd, cwd=cwd, env=env, stdin=input, timeout=timeout, max_output=limit
            )
        except Unavailable as error:
            raise SandboxUnavailableError(str(error)) from error
        except Refused as error:
            with _availability():
                if (await self.sandbox.status()).state != "running":
                    raise
            # The fault is the command's own, such as a directory that is not there.
            return ExecResult(False, CANNOT_RUN, "", f"{error}\n")
        except PermissionError:
            raise
        except OSError as error:
            return ExecResult(
                False, NOT_FOUND if error.errno == errno.ENOENT else CANNOT_RUN, "", f"{error}\n"
            )
        stderr = result.stderr.decode(errors="replace") + explain_failure(result)
        if result.timed_out:
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, result.text + stderr, reason="command")
        if result.truncated:
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, result.text + stderr
            )
        return ExecResult(result.ok, result.status, result.text, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _check_user(user)
        with _availability():
            await self.sandbox.write_file(file, contents, timeout=FILE_TIMEOUT_SECONDS)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _check_user(user)
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _availability():
                data = await self.sandbox.read_file(file, max_size=limit, timeout=FILE_TIMEOUT_SECONDS)
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        _check_user(user)
        command = shlex.join([installed_program(), "exec", self.sandbox.name, "--", "bash", "-l"])
        return SandboxConnection(type="aee", command=command)

    def default_polling_interval(self) -> float:
        return 0.2


@contextmanager
def _availability() -> Iterator[None]:
    try:
        yield
    except (Refused, Unavailable) as error:
        raise SandboxUnavailableError(str(error)) from error


def _check_user(user: str | None) -> None:
    names = {None, str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    if user not in names:
        raise SandboxUserUnsupportedError(f"an aee sandbox has only the user who started it, not {user!r}")
