"""Runs the commands of `aee-shim` that no control socket offers."""

from __future__ import annotations

import json
import os
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from ._errors import Error, Refused
from ._steps import Steps, Wait
from ._types import HostPath, Json

READ_BYTES = 1 << 16
PROGRAM = "aee-shim"


@cache
def installed_program() -> str:
    """Returns the shim that was installed with this package, or else the name to look for on `PATH`."""
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("aee") or []:
            if file.parts[-2:] == ("bin", PROGRAM) and os.path.isfile(path := file.locate()):
                return os.path.abspath(path)
    return PROGRAM


@dataclass(frozen=True)
class Shim:
    """The program `aee-shim`, and the variables that are added to the caller's for it."""

    program: HostPath
    variables: Mapping[str, str]

    def environment(self) -> dict[str, str]:
        return {**os.environ, **self.variables}

    def call(
        self, words: Sequence[str], abandoned: Callable[[Json], None] | None = None
    ) -> Steps[tuple[Json, str]]:
        """Returns a command's JSON and its standard error. Raises `Refused` unless it is `ok`.

        If the caller is cancelled, the command still runs to its end, and its JSON goes to `abandoned`.
        """
        child = subprocess.Popen(
            [self.program, words[0], "--format=json", *words[1:]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=self.environment(),
        )
        assert child.stdout
        assert child.stderr
        stdout, stderr = bytearray(), bytearray()
        pipes = {child.stdout.fileno(): stdout, child.stderr.fileno(): stderr}

        def finish_alone() -> None:
            for descriptor in pipes:
                os.set_blocking(descriptor, True)
            stdout.extend(child.communicate()[0])
            if abandoned:
                with suppress(Error):
                    abandoned(_parse(stdout, ""))

        try:
            for descriptor in pipes:
                os.set_blocking(descriptor, False)
            while pipes:
                yield Wait(list(pipes))
                for descriptor, output in list(pipes.items()):
                    with suppress(BlockingIOError):
                        output += (data := os.read(descriptor, READ_BYTES))
                        if not data:
                            del pipes[descriptor]
        except BaseException:
            threading.Thread(target=finish_alone, daemon=True).start()
            raise
        child.communicate()
        notices = stderr.decode(errors="replace").rstrip()
        return _parse(stdout, notices), notices


def _parse(stdout: bytearray, notices: str) -> Json:
    try:
        reply: Json = json.loads(stdout)
    except ValueError:
        # Bad usage is reported on standard error alone.
        raise Refused(notices or "aee-shim ended without an answer") from None
    if not reply["ok"]:
        error = reply.get("error", "")
        raise Refused(notices if error in notices else f"{error}\n{notices}".rstrip())
    return reply
