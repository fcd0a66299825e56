"""The adapter for the OpenAI Agents SDK, under the real framework with a scripted model."""

import asyncio
import io
import json
import os
import re
import socket
import tarfile
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import pytest
from agents import RunConfig, Runner
from agents.items import ToolCallOutputItem
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig, errors
from agents.sandbox.capabilities import Filesystem, Shell
from agents.sandbox.entries import File
from agents.sandbox.manifest import Environment
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall
from support import is_running, write_policy

from aee.adapters.openai_agents import AeeSandboxClient, AeeSandboxClientOptions


def shell(command: str, **options: object) -> Any:
    return function_call("exec_command", {"cmd": command, **options}, call_id=os.urandom(4).hex())


def patch(*lines: str) -> Any:
    text = "\n".join(["*** Begin Patch", *lines, "*** End Patch", ""])
    return ResponseCustomToolCall(
        type="custom_tool_call", name="apply_patch", input=text, call_id=os.urandom(4).hex()
    )


async def tool_outputs(config: SandboxRunConfig, *calls: Any, manifest: Manifest | None = None) -> list[str]:
    """Runs an agent whose model makes these calls, one in each turn."""
    model = ScriptedModel([*([call] for call in calls), [assistant_message("Done.")]])
    agent: SandboxAgent[None] = SandboxAgent(
        name="worker", model=model, capabilities=[Shell(), Filesystem()], default_manifest=manifest
    )
    result = await Runner.run(agent, "Go.", run_config=RunConfig(sandbox=config, tracing_disabled=True))
    assert result.final_output == "Done."
    return [str(item.output) for item in result.new_items if isinstance(item, ToolCallOutputItem)]


async def test_an_agent_works_and_is_told_of_denials(policy: Path) -> None:
    manifest = Manifest(
        entries={"src/hello.sh": File(content=b"echo hello $WHO\n")},
        environment=Environment(value={"WHO": "you"}),
    )
    _, ran, denied, unwritten, listed = await tool_outputs(
        SandboxRunConfig(client=AeeSandboxClient(policy)),
        patch("*** Update File: src/hello.sh", "@@", "-echo hello $WHO", "+echo goodbye $WHO"),
        shell("sh hello.sh; exit 3", workdir="src"),
        shell("echo after > locked.txt"),
        patch("*** Add File: locked.txt", "+after"),
        shell("echo root=$PWD; ls"),
        manifest=manifest,
    )
    assert "goodbye you" in ran
    assert "code 3" in ran
    assert "policy.aee:3" in denied
    assert "policy.aee:3" in unwritten
    assert "locked.txt" not in listed
    assert not os.path.exists(re.findall(r"root=(/\S+)", listed)[0])


async def test_an_agent_types_into_a_command_that_it_left_running(workspace: Path) -> None:
    client = AeeSandboxClient()
    async with await client.create(manifest=Manifest(root=str(workspace))) as session:
        config = SandboxRunConfig(session=session)
        [started] = await tool_outputs(
            config, shell('read name; test -t 0 && echo "hi $name"', tty=True, yield_time_ms=0)
        )
        keys = {
            "session_id": int(re.findall(r"session ID (\d+)", started)[0]),
            "chars": "you\n",
            "yield_time_ms": 20_000,
        }
        [typed] = await tool_outputs(config, function_call("write_stdin", keys, call_id="keys"))
        assert "hi you" in typed
        assert "code 0" in typed
    await client.delete(session)
    assert workspace.exists()


async def test_a_session_resumes_live_and_from_its_snapshot(tmp_path: Path) -> None:
    client = AeeSandboxClient()
    first = await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path / "snapshots"))
    await first.start()
    await first.write(Path("a/kept.txt"), io.BytesIO(b"kept"))
    assert (await first.exec("echo live > /tmp/note")).ok()
    await first.stop()
    saved = json.dumps(client.serialize_session_state(first.state))

    async with await client.resume(client.deserialize_session_state(json.loads(saved))) as live:
        assert (await live.exec("cat /tmp/note")).stdout == b"live\n"
    await client.delete(live)
    assert not is_running(f"agents-{first.state.session_id.hex}")
    assert not os.path.exists(first.state.manifest.root)

    async with await client.resume(client.deserialize_session_state(json.loads(saved))) as restored:
        assert (await restored.read(Path("a/kept.txt"))).read() == b"kept"
        assert not (await restored.exec("cat /tmp/note")).ok()
    await client.delete(restored)


async def test_failures_are_the_frameworks_own(workspace: Path) -> None:
    escaping = io.BytesIO()
    with tarfile.open(fileobj=escaping, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("../outside"))
    async with await AeeSandboxClient().create(manifest=Manifest(root=str(workspace))) as session:
        assert (await session.exec("no-such-program", shell=False)).exit_code == 127
        with pytest.raises(errors.ExecTimeoutError):
            await session.exec("sleep 600", timeout=0.1)
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("absent"))
        with pytest.raises(errors.WorkspaceArchiveWriteError):
            await session.hydrate_workspace(io.BytesIO(escaping.getvalue()))
        with pytest.raises(ValueError, match="only the user"):
            await session.exec("true", user="root")
    with pytest.raises(errors.ExecTransportError):
        await session.exec("true")


async def test_an_exposed_port_leads_to_a_server_inside(tmp_path: Path, workspace: Path) -> None:
    (workspace / "page").write_text("served")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        client = AeeSandboxClient(write_policy(tmp_path, f"allow listen {port}"))
        options = AeeSandboxClientOptions(exposed_ports=(port,))
        async with await client.create(manifest=Manifest(root=str(workspace)), options=options) as session:
            server = await session.pty_exec_start(
                f"python3 -m http.server {port} --bind 127.0.0.1", yield_time_s=0
            )
            assert server.exit_code is None
            await session.exec(f"until curl -s 127.0.0.1:{port}; do sleep 0.05; done", timeout=30)
            url = (await session.resolve_exposed_port(port)).url_for("http")
            with await asyncio.to_thread(urlopen, url + "page") as reply:
                assert reply.read() == b"served"
