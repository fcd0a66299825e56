"""Commands and files, through the blocking API."""

import errno
import os
import pickle
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import eventually, has_process, open_descriptors

from aee import (
    CommandFailed,
    Denial,
    Denied,
    Output,
    Process,
    Refused,
    Sandbox,
    Terminal,
    TimedOut,
    Unavailable,
)


def read_until(process: Process, text: bytes) -> bytes:
    seen = b""
    while text not in seen:
        event = process.read()
        assert event is not None, seen
        seen += event.data if isinstance(event, Output) else b""
    return seen


def test_a_command_has_its_own_streams_status_directory_and_variables(box: Sandbox, workspace: Path) -> None:
    (workspace / "sub").mkdir()
    result = box.exec('pwd; cat; echo "$WORD" >&2; exit 3', cwd="sub", env={"WORD": "é"}, stdin="in")
    assert (result.status, result.text, result.stderr) == (3, f"{workspace}/sub\nin", "é\n".encode())
    assert (result.ok, result.timed_out, result.truncated) == (False, False, False)
    assert box.exec('cat; pwd; echo "[$WORD]"').text == f"{workspace}\n[]\n"


def test_merged_output_keeps_its_order(box: Sandbox) -> None:
    result = box.exec("echo 1; echo 2 >&2; echo 3", merge_output=True)
    assert (result.stdout, result.stderr) == (b"1\n2\n3\n", b"")


def test_a_program_that_no_rule_grants_is_denied(box: Sandbox, tmp_path: Path) -> None:
    for script in tmp_path / "outside", tmp_path / "project/inside":
        script.write_text("#!/bin/sh\necho ran")
        script.chmod(0o755)
    assert box.exec(["./inside"]).text == "ran\n"
    with pytest.raises(Denied) as caught:
        box.exec([tmp_path / "outside"])
    assert caught.value.rule == "default"
    assert "allow exec" in str(caught.value)


def test_words_that_are_not_utf8_arrive_unchanged(box: Sandbox, workspace: Path) -> None:
    assert box.exec(["sh", "-c", 'printf %s "$0$V"', b"\xff"], env={"V": b"\xfe"}).stdout == b"\xff\xfe"
    box.write_file(b"\xfd", "x")
    assert (workspace / os.fsdecode(b"\xfd")).read_text() == "x"


def test_large_input_and_output_do_not_block_each_other(box: Sandbox) -> None:
    data = os.urandom(8 << 20)
    result = box.exec(["cat"], stdin=data)
    assert result.stdout == data
    assert box.exec(["true"], stdin=data).ok


def test_output_is_capped_and_the_command_runs_to_its_end(box: Sandbox) -> None:
    result = box.exec("seq 1000000; echo end >&2; exit 4", max_output=6)
    assert (result.stdout, result.stderr, result.status, result.truncated) == (
        b"1\n2\n3\n",
        b"end\n",
        4,
        True,
    )
    assert not box.exec("seq 3", max_output=6).truncated


def test_check_raises_with_the_result(box: Sandbox) -> None:
    with pytest.raises(CommandFailed, match="ended with 2\nwhy") as caught:
        box.exec("echo why >&2; exit 2", check=True)
    assert type(caught.value) is CommandFailed
    assert pickle.loads(pickle.dumps(caught.value)).result == caught.value.result


def test_a_timeout_ends_the_command_and_its_children(box: Sandbox) -> None:
    result = box.exec("setsid sleep 601 & echo started; sleep 602", timeout=0.5)
    assert (result.timed_out, result.status, result.text) == (True, 124, "started\n")
    eventually(lambda: not has_process(box, "sleep 60[12]"))
    with pytest.raises(TimeoutError) as caught:
        box.exec(["sleep", "600"], timeout=0.05, check=True)
    assert isinstance(caught.value, TimedOut)


def test_a_background_process_stays_and_does_not_hold_up_its_command(box: Sandbox) -> None:
    assert box.exec("sleep 603 & echo started", timeout=20).text == "started\n"
    eventually(lambda: has_process(box, "sleep 603"))
    assert box.exec("yes >&2 & echo started", max_output=100).text == "started\n"


def test_what_cannot_start_raises_the_matching_error(box: Sandbox, workspace: Path) -> None:
    (workspace / "plain").touch()
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        box.exec(["no-such-program"])
    with pytest.raises(PermissionError):
        box.exec(["./plain"])
    with pytest.raises(Refused, match="nowhere"):
        box.exec(["true"], cwd="nowhere")
    with pytest.raises(ValueError, match="empty"):
        box.exec([])
    with pytest.raises((Refused, OSError)):
        box.exec(["echo", "a\0b"])
    with pytest.raises(Refused):
        box.exec(["true"], timeout=-1)
    with pytest.raises((Refused, OSError)):
        box.exec(["true", *["x" * 100_000] * 200])
    assert box.exec(["true"]).ok


def test_files_go_in_and_out(box: Sandbox, workspace: Path) -> None:
    data = os.urandom(3 << 20)
    box.write_file("a/b/data", data)
    assert (workspace / "a/b/data").read_bytes() == data
    assert box.read_file(workspace / "a/b/data", max_size=len(data)) == data
    box.write_file("a/b/data", "")
    assert box.read_file("a/b/data") == b""


def test_file_errors_are_the_matching_os_errors(box: Sandbox, workspace: Path) -> None:
    (workspace / "mine").touch(mode=0)
    with pytest.raises(FileNotFoundError, match="absent"):
        box.read_file("absent")
    with pytest.raises(IsADirectoryError):
        box.write_file(".", "x")
    with pytest.raises(PermissionError) as refused:
        box.read_file("mine")
    assert not isinstance(refused.value, Denied)
    with pytest.raises(OSError, match="too large") as large:
        box.read_file("/dev/zero", max_size=1 << 20)
    assert large.value.errno == errno.EFBIG
    with pytest.raises(OSError, match="No space"):
        box.write_file("/dev/full", "x")
    box.exec(["mkfifo", "pipe"], check=True)
    with pytest.raises(TimeoutError):
        box.read_file("pipe", timeout=0.1)


def test_a_denied_file_raises_with_the_rule(box: Sandbox, workspace: Path) -> None:
    box.write_file("open.txt", "control")
    assert box.read_file("locked.txt") == b"before"
    with pytest.raises(Denied) as write:
        box.write_file("locked.txt", "after")
    with pytest.raises(Denied) as read:
        box.read_file("secret.txt")
    assert write.value.rule.endswith("policy.aee:3")
    assert read.value.rule.endswith("policy.aee:4")
    assert (workspace / "locked.txt").read_text() == "before"
    copy = pickle.loads(pickle.dumps(read.value))
    assert (copy.denial, copy.errno, copy.filename) == (read.value.denial, errno.EACCES, "secret.txt")


def test_a_command_that_fails_after_a_denial_raises_with_the_rule(box: Sandbox, workspace: Path) -> None:
    # The shim names a denial once on its standard error, but each command must hear of its own.
    for _ in range(20):
        with pytest.raises(Denied) as caught:
            box.exec("echo tried; echo after > locked.txt", check=True)
        assert caught.value.rule.endswith("policy.aee:3")
        assert isinstance(caught.value, CommandFailed)
        assert caught.value.result.text == "tried\n"
    assert pickle.loads(pickle.dumps(caught.value)).rule == caught.value.rule
    assert (workspace / "locked.txt").read_text() == "before"
    assert box.exec("echo after > locked.txt; true", check=True).denials
    assert not box.exec("echo after > open.txt", check=True).denials


def test_output_and_denials_come_while_the_command_runs(box: Sandbox) -> None:
    with box.spawn("echo ready; read line; cat secret.txt 2>&-; echo $line >&2; cat", stdin=True) as process:
        assert process.read() == Output("stdout", b"ready\n")
        process.write("one\n")
        events = {process.read(), process.read()}
        assert Output("stderr", b"one\n") in events
        assert any(isinstance(event, Denial) for event in events)
        process.write(b"rest")
        process.close_stdin()
        assert process.wait().stdout == b"rest"
        assert process.read() is None
        with pytest.raises(BrokenPipeError):
            process.write("late")


def test_a_slow_reader_gets_all_the_output(box: Sandbox) -> None:
    with box.spawn("head -c 60000 /dev/zero; sleep 604 &", terminal=Terminal()) as process:
        size = 0
        for event in process:
            size += len(event.data) if isinstance(event, Output) else 0
            time.sleep(0.02)
    assert size == 60000


def test_a_signal_reaches_the_command(box: Sandbox) -> None:
    with box.spawn(
        "trap 'echo caught; exit 7' USR1; echo ready; while :; do sleep 1 & wait; done"
    ) as process:
        read_until(process, b"ready")
        with pytest.raises(ValueError, match="no signal"):
            process.signal(1000)
        process.signal(signal.SIGUSR1)
        result = process.wait()
        process.signal(signal.SIGUSR1)
    assert (result.status, result.text) == (7, "caught\n")


def test_a_terminal_has_a_size_and_takes_keys(box: Sandbox) -> None:
    script = "trap 'stty size' WINCH; stty size >&2; while :; do sleep 0.05; done"
    with box.spawn(script, terminal=Terminal(30, 100)) as process:
        read_until(process, b"30 100\r\n")
        process.resize(40, 120)
        read_until(process, b"40 120\r\n")
        process.write("\x03")
        assert process.wait().status == 128 + signal.SIGINT


def test_closing_ends_the_command_and_wakes_its_reader_and_writer(box: Sandbox) -> None:
    before = open_descriptors()
    with ThreadPoolExecutor() as threads, box.spawn(["sleep", "605"], stdin=True) as process:
        reader, writer = threads.submit(process.wait), threads.submit(process.write, bytes(4 << 20))
        eventually(lambda: has_process(box, "sleep 605"))
        process.close()
        assert isinstance(reader.exception(20), Unavailable)
        assert isinstance(writer.exception(20), BrokenPipeError)
    eventually(lambda: not has_process(box, "sleep 605"))
    assert open_descriptors() == before


def test_the_callers_children_inherit_no_pipe(box: Sandbox) -> None:
    with box.spawn(["cat"], stdin=True, timeout=20) as process:
        child = subprocess.Popen(["sleep", "60"], close_fds=False)
        try:
            process.close_stdin()
            assert process.wait().ok
        finally:
            child.kill()
            child.wait()


def test_threads_share_a_sandbox(box: Sandbox) -> None:
    def work(number: int) -> str:
        box.write_file(f"{number}.txt", str(number))
        return box.exec(["cat", f"{number}.txt", "-"], stdin="!", check=True).text

    before = open_descriptors()
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(work, range(64))) == [f"{number}!" for number in range(64)]
    assert open_descriptors() == before
