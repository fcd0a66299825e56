"""What is particular to asyncio. The operations themselves are shared with the blocking API."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

import pytest
from support import eventually, has_process, is_running, open_descriptors

from aee import AsyncProcess, AsyncSandbox, Denied, Output, Process, Sandbox, Terminal


async def soon(happened: Callable[[], object]) -> None:
    await asyncio.to_thread(eventually, happened)


def test_both_apis_have_the_same_methods() -> None:
    def public(kind: type) -> set[str]:
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(Sandbox) == public(AsyncSandbox)
    assert public(Process) == public(AsyncProcess)


async def test_a_with_block_starts_and_kills(policy: Path, workspace: Path) -> None:
    data = os.urandom(2 << 20)
    async with AsyncSandbox(policy, workspace=workspace) as box:
        await box.write_file("data", data)
        assert await box.read_file("data") == data
        assert (await box.exec(["cat"], stdin=data)).stdout == data
        with pytest.raises(Denied) as caught:
            await box.write_file("locked.txt", "after")
        assert caught.value.rule.endswith("policy.aee:3")
    assert not is_running(box.name)


async def test_tasks_run_their_commands_at_once(box: Sandbox) -> None:
    joined = AsyncSandbox.attach(box)
    # None of these ends until all have started.
    script = "touch $0.here; until [ $(ls *.here | wc -l) = 20 ]; do sleep 0.05; done; echo $0"
    results = await asyncio.gather(
        *(joined.exec(["sh", "-c", script, str(n)], timeout=30) for n in range(20))
    )
    assert [result.text for result in results] == [f"{n}\n" for n in range(20)]


async def test_cancelling_ends_the_command_and_no_other(box: Sandbox) -> None:
    joined, before = AsyncSandbox.attach(box), open_descriptors()
    async with await joined.spawn(["cat"], stdin=True) as other:
        task = asyncio.create_task(joined.exec("setsid sleep 611 & yes"))
        await soon(lambda: has_process(box, "sleep 611"))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await soon(lambda: not has_process(box, "sleep 611|yes"))
        await other.write("alive")
        assert await other.read() == Output("stdout", b"alive")
    assert open_descriptors() == before


async def test_cancelling_a_start_leaves_no_sandbox(tmp_path: Path, workspace: Path) -> None:
    slow = tmp_path / "slow-shim"
    slow.write_text(f'#!/bin/sh\nsleep 0.2; aee-shim "$@" && touch {tmp_path}/started\n')
    slow.chmod(0o755)
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(AsyncSandbox(name="unwanted", workspace=workspace, shim=slow).start(), 0.05)
    await soon((tmp_path / "started").exists)
    await soon(lambda: not is_running("unwanted"))


async def test_cancelling_a_wait_loses_no_output(box: Sandbox) -> None:
    async with await AsyncSandbox.attach(box).spawn("echo one; touch said; cat", stdin=True) as process:
        waiting = asyncio.create_task(process.wait())
        await soon(lambda: box.exec("test -e said").ok)
        with pytest.raises(RuntimeError, match="already reading"):
            await process.read()
        waiting.cancel()
        await asyncio.wait([waiting])
        await process.write("two")
        process.close_stdin()
        assert (await process.wait()).text == "one\ntwo"


async def test_one_task_writes_to_a_terminal_while_another_reads(box: Sandbox) -> None:
    script = "stty raw -echo; printf .; head -c 300000"
    async with await AsyncSandbox.attach(box).spawn(script, terminal=Terminal()) as process:
        assert await process.read() == Output("stdout", b".")
        writer = asyncio.create_task(process.write(b"x" * 300_000))
        assert (
            b"".join([event.data async for event in process if isinstance(event, Output)]) == b"x" * 300_000
        )
        await writer
