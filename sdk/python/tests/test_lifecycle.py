"""Starting, joining, steering and ending a sandbox."""

import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import urlopen

import pytest
from support import eventually, is_running, write_policy

from aee import Denied, Output, Refused, Sandbox, Unavailable


@pytest.fixture
def host_port() -> Iterator[int]:
    """The port of a server on the host's loopback, which answers `hello`."""

    class Hello(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"hello")

    with HTTPServer(("127.0.0.1", 0), Hello) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port
        server.shutdown()


def test_a_with_block_starts_and_kills(workspace: Path) -> None:
    box = Sandbox(workspace=workspace)
    with pytest.raises(Unavailable, match="not been started"):
        box.exec("true")
    with box:
        status = box.status()
        assert (status.name, status.state, status.workspace) == (box.name, "running", str(workspace))
    assert not is_running(box.name)
    with pytest.raises(Unavailable, match=box.name):
        box.exec("true")
    box.kill()


def test_a_failed_start_says_why(tmp_path: Path, workspace: Path, box: Sandbox) -> None:
    (tmp_path / "bad.aee").write_text("aee 1\nallow nonsense\n")
    with pytest.raises(Refused, match="nonsense"):
        Sandbox(tmp_path / "bad.aee", workspace=workspace).start()
    with pytest.raises(Refused, match="no-such-option"):
        Sandbox(workspace=workspace, options=["--no-such-option"]).start()
    with pytest.raises(Refused, match=box.name), Sandbox(name=box.name, workspace=workspace):
        pass
    assert is_running(box.name)


def test_attaching_shares_the_sandbox_and_does_not_kill_it(box: Sandbox) -> None:
    with Sandbox.attach(box.name) as joined:
        joined.write_file("/tmp/note", "shared")
    assert box.read_file("/tmp/note") == b"shared"
    with pytest.raises(Refused, match="policy"):
        joined.start()
    with pytest.raises(Unavailable, match="absent"):
        Sandbox.attach("absent")
    with pytest.raises(ValueError, match="not the name"):
        Sandbox.attach("../box")


@pytest.mark.parametrize("variable", ["XDG_RUNTIME_DIR", "XDG_STATE_HOME", "HOME"])
def test_attaching_finds_the_socket_where_the_shim_puts_it(
    variable: str, tmp_path: Path, workspace: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    too_long_for_an_address = tmp_path / ("d" * 120)
    too_long_for_an_address.mkdir(mode=0o700)
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv(variable, str(too_long_for_an_address))
    with Sandbox(workspace=workspace) as box:
        assert Sandbox.attach(box.name).exec("echo found").text == "found\n"


def test_a_handle_never_reaches_a_later_sandbox_of_its_name(box: Sandbox, workspace: Path) -> None:
    Sandbox.attach(box.name).kill()
    with Sandbox(name=box.name, workspace=workspace) as later:
        with pytest.raises(Unavailable, match="another has its name"):
            box.exec("true")
        box.kill()
        assert later.exec("true").ok


def test_a_sandbox_ends_with_its_owner_unless_it_is_detached(workspace: Path) -> None:
    script = """if True:
        import aee
        print(aee.Sandbox(detach=True, idle_timeout=60).start().name, aee.Sandbox().start().name)"""
    detached, owned = subprocess.check_output(
        [sys.executable, "-c", script], cwd=workspace, text=True
    ).split()
    eventually(lambda: not is_running(owned))
    assert is_running(detached)
    Sandbox.attach(detached).kill()


def test_a_kill_ends_the_commands_that_run(box: Sandbox) -> None:
    with box.spawn("echo ready; sleep 600") as process:
        assert process.read() == Output("stdout", b"ready\n")
        assert box.status().commands == 1
        box.kill()
        result = process.wait()
    assert result.status == 137
    assert "the sandbox ended" in (result.error or "")


def test_the_shims_variables_pass_only_as_the_policy_says(tmp_path: Path, workspace: Path) -> None:
    policy = write_policy(tmp_path, 'allow env "PASSED"', 'deny env "BANNED"', "limit time 1h")
    with Sandbox(policy, workspace=workspace, env={"PASSED": "yes", "OTHER": "no"}) as box:
        assert box.exec('echo "$PASSED,$OTHER"').text == "yes,\n"
        assert [limit.limit for limit in box.status().limits] == [3600]
        with pytest.raises(Refused, match="BANNED"):
            box.exec("true", env={"BANNED": "1"})


def test_a_paused_sandbox_refuses_commands(box: Sandbox) -> None:
    box.pause()
    assert box.status().state == "paused"
    with pytest.raises(Refused, match="paused"):
        box.exec("true")
    box.resume()
    assert box.exec("true").ok


def test_a_denied_connection_raises_and_allow_adds_a_rule(box: Sandbox, host_port: int) -> None:
    fetch = ["curl", "-fsS", f"http://127.0.0.1:{host_port}"]
    with pytest.raises(Denied) as caught:
        box.exec(["curl", "-fsS", "http://unlisted.test"], check=True)
    assert caught.value.rule == "default"
    assert "unlisted.test" in (caught.value.denial.would_allow or "")
    assert not box.exec(fetch).ok
    box.allow(f'allow connect "localhost:{host_port}"')
    assert box.exec(fetch, check=True).text == "hello"
    with pytest.raises(Refused, match="nonsense"):
        box.allow("allow nonsense")


def test_reload_takes_in_an_edit(box: Sandbox, tmp_path: Path) -> None:
    with pytest.raises(Denied):
        box.write_file("locked.txt", "after")
    write_policy(tmp_path, 'deny read "./secret.txt"')
    box.reload()
    box.write_file("locked.txt", "after")


def test_a_waiting_request_is_approved_or_rejected(tmp_path: Path, workspace: Path, host_port: int) -> None:
    with Sandbox(write_policy(tmp_path, f'ask connect "localhost:{host_port}"'), workspace=workspace) as box:
        for answer, output in ((box.reject, ""), (box.approve, "hello")):
            with box.spawn(["curl", "-fsS", f"http://127.0.0.1:{host_port}"]) as process:
                eventually(lambda: box.status().waiting)
                [request] = box.status().waiting
                assert request.rule.endswith("policy.aee:3")
                answer(request.id)
                assert process.wait().text == output


def test_two_sandboxes_serve_on_one_port(tmp_path: Path, workspace: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    policy = write_policy(tmp_path, f"allow listen {port}")
    serve = f"cd /tmp; exec python3 -um http.server {port} --bind 127.0.0.1"
    with Sandbox(policy, workspace=workspace) as first, Sandbox(policy, workspace=workspace) as second:
        for box in first, second:
            box.write_file("/tmp/name", box.name)
            with box.spawn(serve) as server:
                server.read()
                with urlopen(f"http://127.0.0.1:{box.ports()[port]}/name") as reply:
                    assert reply.read().decode() == box.name
