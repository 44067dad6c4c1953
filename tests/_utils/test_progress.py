import sys

import pytest

from cdonbd_lib._utils.progress import ProgressBar


@pytest.fixture(autouse=True)
def simulate_notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys.modules.get("ipykernel", sys))


def test_only_the_newest_open_bar_is_drawn_and_on_one_line(capsys):
    with ProgressBar(desc="older", total=2) as older:
        with ProgressBar(desc="newer", total=2) as newer:
            newer.refresh()
            older.refresh()
            concurrent_output = capsys.readouterr().out
        older.refresh()
    assert "newer" in concurrent_output
    assert "older" not in concurrent_output
    later_output = capsys.readouterr().out
    assert "older" in later_output
    assert not {"\n", "\x1b"} & set(concurrent_output + later_output)
