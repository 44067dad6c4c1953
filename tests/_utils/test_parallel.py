"""`parallel_map` reports worker failures and progress, and leaves no orphaned workers."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from cdonbd_lib import CdonbdError
from cdonbd_lib._utils.parallel import parallel_map
from cdonbd_lib.cli import _format_options_as_flags

PARENT_SCRIPT = """
import ctypes, os, sys, threading
from cdonbd_lib._utils.parallel import parallel_map

def block_worker(_):
    os.write(1, b"%d\\n" % os.getpid())
    # PyDLL holds the GIL during the call, as a long registration may.
    (ctypes.PyDLL if sys.platform == "linux" and method == "run" else ctypes.CDLL)(None).sleep(100)

method = sys.argv[1]
thread = threading.Thread(target=lambda: list(parallel_map(block_worker, range(4), 2, "test")))
getattr(thread, method)()
thread.join()
"""


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("method", ["run", "start"], ids=["main thread", "another thread"])
def test_workers_exit_when_parent_is_killed(method):
    with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT, method], stdout=subprocess.PIPE) as parent:
        workers = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        parent.kill()
    deadline = time.monotonic() + 15
    while (running_workers := list(filter(is_running, workers))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for worker in running_workers:
        worker.kill()
    assert not running_workers


def test_killed_worker_raises_cdonbd_error_and_next_map_succeeds():
    with pytest.raises(CdonbdError, match="worker died.*memory.*fewer jobs"):
        list(parallel_map(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(2), 2, "test"))
    assert list(parallel_map(abs, [-1, -2], 2, "test")) == [1, 2]


def test_memory_error_is_converted_to_cdonbd_error():
    with pytest.raises(CdonbdError, match="Out of memory"):
        list(parallel_map(bytearray, [2**60], 1, "test"))


def test_progress_is_shown_in_notebook_and_terminal_but_not_when_redirected(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    list(parallel_map(time.sleep, [1.1], 1, "live"))
    monkeypatch.delitem(sys.modules, "ipykernel")
    list(parallel_map(time.sleep, [1.1], 1, "redirected"))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    list(parallel_map(time.sleep, [1.1], 1, "command"))
    out, err = capsys.readouterr()
    assert "redirected" not in out + err
    assert ("live" in out, "live" in err, "command" in out, "command" in err) == (True, False, False, True)


def test_options_in_messages_become_flags_only_on_the_command_line():
    message = 'my_values="r".csv: use exclude_bad=True, give values="r", or set `id_column` and not `other`.'
    assert str(CdonbdError(message)) == message
    cli_message = _format_options_as_flags(message, ["exclude_bad", "values", "id_column"])
    assert cli_message == 'my_values="r".csv: use --exclude-bad, give --values r, or set --id-column and not `other`.'
