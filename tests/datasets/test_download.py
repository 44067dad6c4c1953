import hashlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from cdonbd_lib import CdonbdError
from cdonbd_lib.datasets import download
from cdonbd_lib.datasets.download import fetch
from cdonbd_lib.datasets.manifest import MANIFESTS, Manifest

CONTENT = bytes(range(256)) * 1024
SHA256 = "sha256:" + hashlib.sha256(CONTENT).hexdigest()
BODIES = {
    "complete": CONTENT,
    "truncated": CONTENT,
    "stall": CONTENT,
    "altered": CONTENT[::-1],
    "secondary limit": b"You have exceeded a secondary rate limit.",
}
START_TIME = 1_800_000_000


def create_github_headers(reset_time, remaining=0):
    return {"x-ratelimit-limit": 60, "x-ratelimit-remaining": remaining, "x-ratelimit-reset": reset_time}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        response = self.server.responses.pop(0) if len(self.server.responses) > 1 else self.server.responses[0]
        response, headers = response if isinstance(response, tuple) else (response, {})
        body = BODIES.get(response, b"")
        self.send_response(403 if response == "secondary limit" else response if isinstance(response, int) else 200)
        self.send_header("Content-Length", str(len(body)))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:100_000] if response in ("truncated", "stall") else body)
        if response == "stall":
            self.server.stalled.set()
            self.rfile.read(1)  # block until the client disconnects

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CDONBD_DATA", str(tmp_path / "dätä directory"))
    monkeypatch.delenv("CDONBD_MIRROR", raising=False)
    return tmp_path / "dätä directory"


@pytest.fixture(autouse=True)
def sleep_durations(monkeypatch):
    """The duration of each sleep in seconds, on a fake clock that advances only by sleeping."""
    sleep_durations = []
    clock = SimpleNamespace(
        sleep=sleep_durations.append,
        monotonic=lambda: sum(sleep_durations),
        time=lambda: START_TIME + sum(sleep_durations),
        strftime=time.strftime,
    )
    monkeypatch.setattr(download, "time", clock)
    monkeypatch.setattr(download, "_retry_times", defaultdict(float))
    return sleep_durations


@pytest.fixture
def closed_host(closed_port):
    return f"127.0.0.1:{closed_port}"


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.responses = ["complete"]
        server.request_count = 0
        server.stalled = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/a%20b/scan.mat"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("checksum", [SHA256, "md5:" + hashlib.md5(CONTENT).hexdigest(), None])
def test_file_is_cached_and_downloaded_again_if_corrupt(server, checksum):
    file = fetch(server.url, checksum)
    assert fetch(server.url, checksum).read_bytes() == CONTENT
    assert server.request_count == 1
    file.write_bytes(CONTENT[:-1])
    assert fetch(server.url, checksum).read_bytes() == CONTENT


@pytest.mark.parametrize("failure", ["truncated", "altered", "secondary limit", 429, 503])
def test_transient_error_is_retried(server, failure):
    server.responses = [failure, "complete"]
    assert fetch(server.url, SHA256).read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("failure", "checksum", "reason", "request_count"),
    [
        (404, SHA256, "HTTP 404", 1),
        (403, SHA256, "HTTP 403", 1),
        (429, SHA256, "rate limit exceeded. Try again later; completed downloads are kept", 7),
        ((403, create_github_headers(START_TIME + 600, remaining=59)), SHA256, "HTTP 403", 1),
        ((429, {"Retry-After": 7200}), SHA256, "Try again in 120 min; completed downloads are kept", 1),
        ("truncated", None, "transfer was interrupted", 4),
        ("altered", SHA256, "checksum mismatch", 4),
        (200, None, "empty file", 4),
    ],
)
def test_persistent_error_is_reported_and_leaves_no_file(
    server, data_directory, failure, checksum, reason, request_count
):
    server.responses = [failure]
    with pytest.raises(CdonbdError, match=rf"^Cannot download a b/scan.mat from 127.0.0.1: .*{reason}\.$"):
        fetch(server.url, checksum)
    assert server.request_count == request_count
    assert [file for file in data_directory.rglob("*scan.mat*") if file.suffix != ".lock"] == []


@pytest.mark.parametrize("status", [429, 403, 503])
def test_rate_limit_delay_is_respected_and_logged(server, sleep_durations, capsys, status):
    server.responses = [(status, {"Retry-After": 45})] * 5 + ["complete"]
    assert fetch(server.url, SHA256).read_bytes() == CONTENT
    assert sleep_durations == [45] * 5
    assert "".join(capsys.readouterr()).count("waiting 45 s to download scan.mat") == 5


@pytest.mark.parametrize("status", [403, 429])
def test_github_limit_is_waited_out_until_its_reset_time(server, sleep_durations, capsys, status):
    server.responses = [(status, create_github_headers(START_TIME + 3540)), "complete"]
    assert fetch(server.url, SHA256).read_bytes() == CONTENT
    assert sleep_durations == [3540 + download.RESET_MARGIN]
    assert f"Rate limit of 127.0.0.1:{server.server_port}: waiting 60 min" in "".join(capsys.readouterr())


def test_reset_time_in_the_past_is_a_rate_limit(server, sleep_durations):
    server.responses = [(403, create_github_headers(START_TIME - 100)), "complete"]
    assert fetch(server.url, SHA256).read_bytes() == CONTENT
    assert sleep_durations == [download.RESET_MARGIN]


def test_backoff_outlasts_an_hourly_limit_without_headers(server, sleep_durations):
    server.responses = [429] * len(download.BACKOFF_DELAYS) + ["complete"]
    assert fetch(server.url, SHA256).read_bytes() == CONTENT
    assert min(sleep_durations) >= 60 and sum(sleep_durations) > 3600


def test_rate_limits_do_not_use_the_retries_of_truncated_transfers(server, sleep_durations):
    limits = [(403, create_github_headers(START_TIME + 3600 * hour)) for hour in range(1, 6)]
    server.responses = [*limits, "truncated", "truncated", "truncated", "complete"]
    assert fetch(server.url, SHA256).read_bytes() == CONTENT
    assert sleep_durations[5:] == list(download.RETRY_DELAYS)


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
def test_interrupt_ends_the_wait_of_all_threads_and_keeps_completed_downloads(server):
    files = {f"{server.url}{number}": SHA256 for number in range(3)}
    server.responses = ["complete", (403, create_github_headers(int(time.time()) + 3000))]
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from cdonbd_lib.datasets.manifest import Manifest;"
        f"Manifest('test', '', '', '', '', {files}).fetch_all({list(files)})"
    )
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert all("Rate limit" in process.stderr.readline() for _ in range(2))
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            process.kill()
    server.responses, server.request_count = ["complete"], 0
    assert [fetch(url, SHA256).read_bytes() for url in files] == [CONTENT] * 3
    assert server.request_count == 2


@pytest.mark.parametrize("response", [202, (405, {"x-amzn-waf-action": "captcha"})])
def test_bot_challenge_is_named_and_its_advice_works(server, data_directory, response):
    server.responses = [response]
    with pytest.raises(CdonbdError, match=f"bot challenge.*save {server.url} from a browser") as error:
        fetch(server.url, SHA256)
    file = data_directory / re.search("browser as (.*) in the data directory", str(error.value))[1]
    file.write_bytes(CONTENT)
    assert fetch(server.url, SHA256) == file
    assert server.request_count == 1


def test_version_is_not_part_of_the_local_path(server):
    file = fetch(server.url, SHA256)
    assert fetch(f"{server.url}?versionId=a.b", SHA256) == fetch(server.url, SHA256, "/versions/1") == file
    assert server.request_count == 1


def test_retry_after_may_be_a_date_or_invalid(server, sleep_durations):
    date = formatdate(time.time() + 300, usegmt=True)
    server.responses = [(429, {"Retry-After": date}), (429, {"Retry-After": "soon"}), "complete"]
    fetch(server.url, SHA256)
    assert sleep_durations[:2] == [pytest.approx(300, abs=30), pytest.approx(download.BACKOFF_DELAYS[1])]


def test_long_rate_limit_blocks_the_host_and_keeps_completed_downloads(server, sleep_durations):
    manifest = Manifest("test", "", "", "", "", {f"{server.url}{number}": SHA256 for number in range(3)})
    first, second, third = manifest.files
    server.responses = ["complete", (429, {"Retry-After": 7200}), "complete"]
    for urls in ([first, second], [third]):
        with pytest.raises(CdonbdError, match="Try again in 120 min"):
            manifest.fetch_all(urls)
    assert server.request_count == 2
    sleep_durations.append(7200)
    assert [file.read_bytes() for file in manifest.fetch_all([first, second, third])] == [CONTENT] * 3
    assert server.request_count == 4


def test_unreachable_host_fails_after_the_first_file(closed_host, data_directory, sleep_durations):
    files = {f"http://{closed_host}/{number}/scan.mat": SHA256 for number in range(20)}
    with pytest.raises(CdonbdError, match="0/scan.mat from 127.0.0.1: the host is unreachable"):
        Manifest("test", "", "", "", "", files).fetch_all(list(files))
    assert [path.name for path in data_directory.glob("downloads/*/*")] == ["0"]
    assert not sleep_durations


def test_longest_manifest_url_gets_a_short_path(server, data_directory):
    longest = max((url for manifest in MANIFESTS.values() for url in manifest.files), key=len)
    url = f"{server.url}/{longest.removeprefix('https://')}"
    first, second = fetch(url, SHA256), fetch(url.replace("/a%20b/", "/c/"), SHA256)
    assert len(longest) > 200 > 80 > len(str(first.relative_to(data_directory)))
    assert first.name == second.name
    assert first != second


@pytest.mark.parametrize("root", ["mirror", "dätä directory/downloads"])
def test_file_at_its_full_path_is_used(closed_host, tmp_path, monkeypatch, root):
    path = f"{'long' * 30}/scan.mat"
    file = tmp_path / root / closed_host / path
    file.parent.mkdir(parents=True)
    file.write_bytes(CONTENT)
    monkeypatch.setenv("CDONBD_MIRROR", str(tmp_path / "mirror"))
    assert fetch(f"http://{closed_host}/{path}", SHA256) == file


def test_concurrent_fetches_share_one_download(server):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: fetch(server.url, SHA256).read_bytes(), range(4))) == {CONTENT}
    assert server.request_count == 1


def test_partial_file_of_a_killed_process_is_discarded(server, data_directory):
    server.responses = ["stall", "complete"]
    code = f"from cdonbd_lib.datasets.download import fetch; fetch({server.url!r}, None)"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        stalled = server.stalled.wait(60)
        process.kill()
    assert stalled
    assert fetch(server.url, None).read_bytes() == CONTENT
    assert not list(data_directory.rglob("*.part"))


def test_mirror_takes_precedence_and_is_verified(closed_host, tmp_path, data_directory, monkeypatch):
    file = tmp_path / "mirror" / closed_host / "a b/scan.mat"
    file.parent.mkdir(parents=True)
    file.write_bytes(CONTENT)
    monkeypatch.setenv("CDONBD_MIRROR", str(tmp_path / "mirror"))
    assert fetch(f"http://{closed_host}/a%20b/scan.mat", SHA256) == file
    assert not data_directory.exists()
    file.write_bytes(CONTENT[:-1])
    with pytest.raises(CdonbdError, match="^a b/scan.mat in CDONBD_MIRROR is truncated or altered"):
        fetch(f"http://{closed_host}/a%20b/scan.mat", SHA256)


@pytest.mark.parametrize("suffix", ["", f"/{'long' * 30}/scan.mat"], ids=["short", "long"])
def test_downloads_directory_works_as_a_mirror(server, data_directory, tmp_path, monkeypatch, suffix):
    server.url += suffix
    file = fetch(server.url, SHA256)
    monkeypatch.setenv("CDONBD_MIRROR", str(data_directory / "downloads"))
    monkeypatch.setenv("CDONBD_DATA", str(tmp_path / "elsewhere"))
    assert fetch(server.url, SHA256) == file


def test_read_only_directory_serves_cached_files(server, monkeypatch):
    def raise_permission_error(*_, **__):
        raise PermissionError(13, "Permission denied")

    file = fetch(server.url, SHA256)
    monkeypatch.setattr(os, "open", raise_permission_error)  # root ignores file modes; each write first opens the lock
    assert fetch(server.url, SHA256) == file
    with pytest.raises(CdonbdError, match="Permission denied.*set CDONBD_DATA"):
        fetch(server.url + "2", SHA256)


def test_unwritable_directory_error_omits_its_path(server, data_directory):
    data_directory.write_text("a file")
    with pytest.raises(CdonbdError, match="^Cannot save a b/scan.mat.*set CDONBD_DATA") as error:
        fetch(server.url, SHA256)
    assert data_directory.name not in str(error.value)


def test_url_with_parent_segments_is_rejected(closed_host):
    with pytest.raises(CdonbdError, match=r"not a valid HTTP\(S\) URL of a file"):
        fetch(f"http://{closed_host}/%2E%2E/%2E%2E/scan.mat", None)
