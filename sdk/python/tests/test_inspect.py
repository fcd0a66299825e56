"""The Inspect adapter, under Inspect's conformance suite and in a real evaluation."""

import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import pytest
from inspect_ai.util import SandboxEnvironment, SandboxUnavailableError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check
from support import is_running

from aee.adapters.inspect_ai import AeeConfig, AeeSandboxEnvironment

ONE_USER = "it adds an account as root, and a sandbox has only the user who started it"
EXPECTED_FAILURES = {
    "test_exec_as_user": ONE_USER,
    "test_read_file_as_user": ONE_USER,
    "test_write_file_as_user": ONE_USER,
}

globals().update({name: getattr(self_check, name) for name in self_check.__all__})


@pytest.fixture
async def sandbox_env(request: pytest.FixtureRequest) -> AsyncIterator[SandboxEnvironment]:
    if reason := EXPECTED_FAILURES.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError, strict=True))
    environments = await AeeSandboxEnvironment.sample_init("test", None, {})
    yield environments["default"]
    await AeeSandboxEnvironment.sample_cleanup("test", None, environments, False)


def test_the_whole_suite_is_there() -> None:
    assert len(self_check.__all__) >= 50
    assert set(self_check.__all__) >= EXPECTED_FAILURES.keys()


async def test_cleanup_removes_the_workspace_and_follows_no_link(policy: Path, workspace: Path) -> None:
    config = AeeConfig(policies=(str(policy),))
    environments = await AeeSandboxEnvironment.sample_init("test", config, {})
    own, mode = environments["default"].as_type(AeeSandboxEnvironment), workspace.stat().st_mode
    assert (await own.exec(["sh", "-c", f"mkdir -p a/b; ln -s {workspace} a/b/link; chmod 0 a/b a"])).success
    assert (await own.exec(["no-such-program"])).returncode == 127
    assert "nowhere" in (await own.exec(["true"], cwd="nowhere")).stderr
    await own.sandbox.pause()
    with pytest.raises(SandboxUnavailableError, match="paused"):
        await own.exec(["true"])
    await AeeSandboxEnvironment.sample_cleanup("test", config, environments, False)
    assert not os.path.exists(own.workspace)
    assert not is_running(own.sandbox.name)
    assert workspace.stat().st_mode == mode
    with pytest.raises(SandboxUnavailableError):
        await own.exec(["true"])


# This imports nothing of aee, so only the entry point can lead Inspect to the adapter.
EVALUATION = """
import json, sys
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor

turns = [ModelOutput.for_tool_call("mockllm", "bash", {"command": line}) for line in sys.argv[2:]]
# For this tool, Inspect installs a program of its own in the sandbox.
turns.append(ModelOutput.for_tool_call("mockllm", "text_editor", {"command": "view", "path": "made.txt"}))
turns.append(ModelOutput.from_content("mockllm", "Done."))
for turn in turns:
    turn.usage = ModelUsage()
sample = Sample("Go.", files={"given.txt": "given"}, setup="#!/bin/sh\\necho set up > made.txt")
task = Task([sample], solver=[use_tools(bash(), text_editor()), generate()], sandbox=("aee", sys.argv[1]))
[log] = eval(task, model=get_model("mockllm/model", custom_outputs=turns), display="none")
assert log.status == "success", log.error
print(json.dumps([message.text for message in log.samples[0].messages if message.role == "tool"]))
"""


def test_an_evaluation_finds_the_adapter_by_its_entry_point(policy: Path, workspace: Path) -> None:
    words = [sys.executable, "-c", EVALUATION, str(policy), "cat given.txt made.txt", "echo > locked.txt"]
    worked, denied, viewed = json.loads(subprocess.check_output(words, cwd=workspace))
    assert "givenset up" in worked
    assert "policy.aee:3" in denied
    assert "set up" in viewed
