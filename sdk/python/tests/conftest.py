"""Makes a skipped test a failure, and gives the fixtures that the suites share.

The suites need `aee-shim` on `PATH`, this package installed, and an ordinary user.
"""

from collections.abc import Generator, Iterator
from pathlib import Path

import pytest
from support import write_policy

from aee import Sandbox


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report


@pytest.fixture
def workspace(tmp_path: Path) -> Path:
    path = tmp_path / "project"
    path.mkdir()
    return path


@pytest.fixture
def policy(tmp_path: Path) -> Path:
    """A policy whose line 3 denies writing `locked.txt`, and line 4 reading `secret.txt`."""
    return write_policy(tmp_path, 'deny write "./locked.txt"', 'deny read "./secret.txt"')


@pytest.fixture
def box(policy: Path, workspace: Path) -> Iterator[Sandbox]:
    (workspace / "locked.txt").write_text("before")
    (workspace / "secret.txt").write_text("hidden")
    with Sandbox(policy, workspace=workspace) as sandbox:
        yield sandbox
