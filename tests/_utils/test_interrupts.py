"""An interrupt always ends the operation, and never leaves a partial report."""

import signal
import threading
import time
import weakref
from pathlib import Path

import pytest

from cdonbd_lib._utils.interrupts import handle_interrupts
from cdonbd_lib._utils.parallel import parallel_map, submit_to_thread
from cdonbd_lib.report.output import stage_report


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def signal_number(request):
    previous_handler = signal.signal(request.param, signal.default_int_handler)
    yield request.param
    assert signal.signal(request.param, previous_handler) is signal.default_int_handler


def write_report(directory, text, callback=lambda: None):
    with stage_report(directory, "validate") as staging_directory:
        for name in ("index.html", "run.json"):
            (staging_directory / name).write_text(text)
        callback()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_signal_swallowed_by_a_finalizer_keeps_the_earlier_report(tmp_path, signal_number):
    write_report(tmp_path, "old")
    with pytest.raises(KeyboardInterrupt):
        write_report(tmp_path, "new", lambda: weakref.finalize(set(), signal.raise_signal, signal_number))
    assert (tmp_path / "index.html").read_text() == "old"


def test_signal_during_the_final_move_leaves_the_complete_new_report(tmp_path, signal_number, monkeypatch):
    write_report(tmp_path, "old")
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (replace(*paths), signal.raise_signal(signal_number)))
    with pytest.raises(KeyboardInterrupt):
        write_report(tmp_path, "new")
    assert [(tmp_path / name).read_text() for name in ("index.html", "run.json")] == ["new", "new"]


def test_interrupt_stops_background_work(signal_number):
    processed_items = []
    started = threading.Event()

    def process(item):
        started.set()
        time.sleep(0.01)
        processed_items.append(item)

    with pytest.raises(KeyboardInterrupt), handle_interrupts():
        wait_for_result = submit_to_thread(lambda: list(parallel_map(process, range(3000), 2, "test", threads=True)), 2)
        started.wait()
        signal.raise_signal(signal_number)
    with pytest.raises(KeyboardInterrupt):
        wait_for_result()
    assert len(processed_items) < 3000
