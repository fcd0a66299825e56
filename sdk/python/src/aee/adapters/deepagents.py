"""Lets deepagents run its tools in a sandbox.

with Sandbox("policy.aee") as box:
    agent = create_deep_agent(model, backend=AeeBackend(box))
"""

from __future__ import annotations

import errno

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from .._errors import Denied, Refused
from .._sandbox import AsyncSandbox, Sandbox
from .._steps import Steps, awaitable, blocking
from ._common import CANNOT_RUN, explain_failure

FILE_ERRORS: dict[int | None, str] = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "invalid_path",
    errno.ENAMETOOLONG: "invalid_path",
    errno.ELOOP: "invalid_path",
}


class AeeBackend(BaseSandbox):
    """A deepagents backend on a running sandbox, which stays the caller's to kill.

    `timeout` is for commands that name none, and 0 means no limit.
    """

    def __init__(
        self,
        sandbox: Sandbox | AsyncSandbox,
        *,
        shell: str = "bash",
        timeout: int = 120,
        max_output: int = 4 << 20,
    ) -> None:
        self._sandbox = sandbox
        self._shell = shell
        self._timeout = timeout
        self._max_output = max_output

    @property
    def id(self) -> str:
        return self._sandbox.name

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return blocking(self._execute)(command, timeout)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return await awaitable(self._execute)(command, timeout)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [blocking(self._upload)(path, data) for path, data in files]

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [await awaitable(self._upload)(path, data) for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [blocking(self._download)(path) for path in paths]

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [await awaitable(self._download)(path) for path in paths]

    def _execute(self, command: str, timeout: int | None) -> Steps[ExecuteResponse]:
        seconds = (self._timeout if timeout is None else timeout) or None
        try:
            result = yield from self._sandbox._exec(
                [self._shell, "-c", command], timeout=seconds, merge_output=True, max_output=self._max_output
            )
        except (OSError, Refused) as error:
            # The model can mend a command that is too long, or has a NUL in it.
            return ExecuteResponse(f"aee: {error}\n", CANNOT_RUN)
        notes = explain_failure(result)
        output = result.text
        if notes and output and not output.endswith("\n"):
            output += "\n"
        return ExecuteResponse(output + notes, result.status, result.truncated)

    def _upload(self, path: str, data: bytes) -> Steps[FileUploadResponse]:
        if not _is_valid(path):
            return FileUploadResponse(path, "invalid_path")
        try:
            yield from self._sandbox._write_file(path, data, timeout=self._timeout or None)
        except OSError as error:
            return FileUploadResponse(path, _describe(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> Steps[FileDownloadResponse]:
        if not _is_valid(path):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            data = yield from self._sandbox._read_file(path, timeout=self._timeout or None)
        except OSError as error:
            return FileDownloadResponse(path, error=_describe(error))
        return FileDownloadResponse(path, data)


def _is_valid(path: str) -> bool:
    return path.startswith("/") and "\0" not in path


def _describe(error: OSError) -> str:
    if isinstance(error, Denied):
        return f"permission_denied: {error.denial.message}"
    return FILE_ERRORS.get(error.errno, str(error))
