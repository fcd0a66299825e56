"""Copy-on-write sandboxes. These need namespaces."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from support import eventually, has_process

from aee import AsyncSandbox, Change, Refused, Sandbox


@pytest.fixture(autouse=True)
def own_layers(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def layered(workspace: Path) -> Iterator[Sandbox]:
    (workspace / "notes").write_text("host\n")
    with Sandbox(workspace=workspace, copy_on_write=True, snapshot_turns=True) as sandbox:
        yield sandbox


def test_a_rollback_returns_the_files_and_keeps_the_processes(layered: Sandbox, workspace: Path) -> None:
    layered.write_file("notes", "one\n")
    layered.snapshot("first")
    layered.exec("echo two > notes; touch new; sleep 621 &", check=True)
    layered.rollback("first")
    assert layered.exec("cat notes; ls").text == "one\nnotes\n"
    eventually(lambda: has_process(layered, "sleep 621"))
    assert layered.status().snapshots == ["first"]
    assert (workspace / "notes").read_text() == "host\n"
    with pytest.raises(Refused, match="unknown"):
        layered.rollback("unknown")


def test_a_fork_goes_its_own_way(layered: Sandbox, workspace: Path) -> None:
    layered.write_file("notes", "shared\n")
    layered.fork("branch")
    with Sandbox(name="branch", workspace=workspace, copy_on_write=True) as branch:
        branch.exec("echo branch >> notes", check=True)
        assert branch.read_file("notes") == b"shared\nbranch\n"
    assert layered.read_file("notes") == b"shared\n"


def test_changes_are_listed_and_applied(layered: Sandbox, workspace: Path) -> None:
    layered.write_file("notes", "layer\n")
    assert layered.changes() == [Change("notes", "modified", "file", None)]
    assert "-host\n+layer\n" in layered.patch()
    layered.kill()
    assert layered.apply().count == 1
    assert (workspace / "notes").read_text() == "layer\n"


async def test_a_conflict_is_refused_or_skipped(layered: Sandbox, workspace: Path) -> None:
    box = AsyncSandbox.attach(layered)
    await box.exec("echo layer > notes; touch new", check=True)
    await box.kill()
    (workspace / "notes").write_text("edited\n")
    with pytest.raises(Refused, match="notes"):
        await box.apply()
    assert not (workspace / "new").exists()
    applied = await box.apply(skip_refused=True)
    assert (applied.count, [change.path for change in applied.refused]) == (1, ["notes"])
    await box.discard()
    with pytest.raises(Refused, match=box.name):
        await box.changes()


def test_a_plain_sandbox_has_no_snapshots(box: Sandbox) -> None:
    with pytest.raises(Refused, match="copy-on-write"):
        box.snapshot("first")
