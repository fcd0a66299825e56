"""Holds what the adapters share: the wording of denials for a model, and the removal of a workspace."""

from __future__ import annotations

import os
import shutil
import stat
from contextlib import suppress

from .._errors import reasons
from .._types import Result

# These are a shell's exit statuses for a program that cannot be run, and for one that is not found.
CANNOT_RUN = 126
NOT_FOUND = 127


def explain_failure(result: Result) -> str:
    """Says what the shim knows of a command that failed. Frameworks parse the output of the others."""
    return "" if result.ok else "".join(f"aee: {reason}\n" for reason in reasons(result))


def remove_workspace(root: str) -> None:
    """Removes a directory whose sandbox has ended, even if that took away its permissions.

    `TemporaryDirectory` is not used, since in older Pythons its cleanup changes modes through links.
    """
    with suppress(FileNotFoundError):
        os.chmod(root, stat.S_IRWXU)
        for parent, directories, _ in os.walk(root):
            for path in (os.path.join(parent, name) for name in directories):
                if not os.path.islink(path):
                    os.chmod(path, stat.S_IRWXU)
        shutil.rmtree(root)
