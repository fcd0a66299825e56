"""The deepagents adapter, under the conformance suite of `langchain-tests` and under a real agent."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_tests.integration_tests.sandboxes import SandboxIntegrationTests

from aee import Sandbox
from aee.adapters.deepagents import AeeBackend

ABSOLUTE_PATHS = "the suite wants relative paths, and deepagents' own `BaseSandbox.glob` gives absolute ones"
EXPECTED_FAILURES = {
    "test_glob": ABSOLUTE_PATHS,
    "test_glob_basic_pattern": ABSOLUTE_PATHS,
    "test_glob_hidden_files_explicitly": ABSOLUTE_PATHS,
    "test_glob_with_character_class": ABSOLUTE_PATHS,
    "test_glob_with_question_mark": ABSOLUTE_PATHS,
    "test_glob_with_directories": "deepagents' own `BaseSandbox.glob` lists only files",
    "test_write_existing_file_fails": "deepagents' own `BaseSandbox.write` overwrites",
}


class TestConformance(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, tmp_path_factory: pytest.TempPathFactory) -> Iterator[AeeBackend]:
        workspace = tmp_path_factory.mktemp("project")
        # The suite runs `python`, which Debian does not have.
        (workspace / "python").symlink_to("/usr/bin/python3")
        with Sandbox(workspace=workspace, env={"PATH": f"{os.environ['PATH']}:{workspace}"}) as box:
            yield AeeBackend(box)

    @pytest.fixture(autouse=True)
    def expect_failures(self, request: pytest.FixtureRequest) -> None:
        if reason := EXPECTED_FAILURES.get(request.node.originalname):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


def test_the_whole_suite_is_there() -> None:
    names = {name for name in dir(TestConformance) if name.startswith("test_")}
    assert len(names) >= 85
    assert names >= EXPECTED_FAILURES.keys()


def test_timeouts_caps_and_bad_commands_are_reported(box: Sandbox) -> None:
    backend = AeeBackend(box, max_output=4)
    late = backend.execute("printf hi; sleep 600", timeout=1)
    assert (late.exit_code, late.output) == (124, "hi\naee: the timeout of 1 s was reached\n")
    long = backend.execute("echo 1 >&2; [[ -n $BASH ]] && seq 2 9")
    assert (long.output, long.truncated) == ("1\n2\n", True)
    assert backend.execute("echo \0").exit_code == 126


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, *_: Any, **__: Any) -> "ScriptedModel":
        return self


def test_an_agent_works_and_is_told_of_denials(box: Sandbox, workspace: Path) -> None:
    calls = [
        ("write_file", {"file_path": f"{workspace}/hello.sh", "content": "echo hello"}),
        ("execute", {"command": "sh hello.sh"}),
        ("execute", {"command": "cat secret.txt"}),
        ("write_file", {"file_path": f"{workspace}/locked.txt", "content": "after"}),
    ]
    turns = [
        AIMessage("", tool_calls=[{"name": name, "args": args, "id": str(n)}])
        for n, (name, args) in enumerate(calls)
    ]
    agent = create_deep_agent(
        ScriptedModel(messages=iter([*turns, AIMessage("Done.")])), backend=AeeBackend(box)
    )
    messages = agent.invoke({"messages": [{"role": "user", "content": "Go."}]})["messages"]
    _, ran, read, written = (message.text for message in messages if isinstance(message, ToolMessage))
    assert "hello" in ran
    assert "policy.aee:4" in read
    assert "hidden" not in read
    assert "policy.aee:3" in written
    assert (workspace / "locked.txt").read_text() == "before"
