"""Checksummed downloads, with a local mirror, retries and rate-limit backoff."""

import hashlib
import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from filelock import FileLock
from urllib3.exceptions import InvalidHeader, MaxRetryError
from urllib3.util import Retry

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.progress import ProgressBar, get_progress_stream
from cdonbd_lib._utils.storage import get_data_directory, hash_file
from cdonbd_lib._utils.text import format_duration

MAX_PATH_LENGTH = 100  # characters of a relative path, which leaves most of Windows' 260 to the data directory
TIMEOUTS = (4, 30)  # connect and read timeouts in seconds
RETRY_DELAYS = (1, 2, 3)  # delay in seconds before each retry of a transient error
# The same for a rate limit that states no reset time. GitHub requires a minute or more, and the sum exceeds its hour.
BACKOFF_DELAYS = (60, 120, 240, 480, 960, 1920)
RESET_MARGIN = 60  # seconds after a stated reset time, since the local clock may be ahead of the host's
MAX_DELAY = 3900  # seconds: an hour, and a margin for clock skew. A longer delay raises an error.

_retry_times: defaultdict[str, float] = defaultdict(float)  # earliest monotonic time by host, shared by all threads
_reachable_hosts: set[str] = set()


class DownloadError(Exception):
    """A failed download attempt that a retry would not fix."""


class TransientError(DownloadError):
    """A failed download attempt that is retried after each of `RETRY_DELAYS`."""


class RateLimitError(DownloadError):
    """A download attempt that the host rejected because of its rate limit."""


def fetch(url: str, checksum: str | None, version_suffix: str = "") -> Path:
    """Return a local copy of `url`, which must not be modified. `checksum` is "sha256:...", "md5:..." or None.

    `version_suffix` is appended to `url` in the request. Neither it nor a query string is part of the local path.
    """
    relative_paths = _get_relative_paths(url)
    cache_path, full_path = relative_paths
    label = "/".join(full_path.parts[-2:])  # includes the directory, because COBRE's groups share file names
    if mirror := os.environ.get("CDONBD_MIRROR"):
        for path in relative_paths:
            file = Path(mirror).expanduser().absolute() / path
            if _is_intact(file, checksum):
                return file
            if file.is_file():
                raise CdonbdError(f"{label} in CDONBD_MIRROR is truncated or altered: replace or remove it.")
    directory = get_data_directory() / "downloads"
    try:
        for path in relative_paths:
            if _is_intact(directory / path, checksum):
                return directory / path
        return _download_with_retries(url + version_suffix, directory / cache_path, checksum)
    except DownloadError as error:
        raise CdonbdError(f"Cannot download {label} from {urlsplit(url).hostname}: {error}.") from None
    except OSError as error:
        raise CdonbdError(
            f"Cannot save {label} in the data directory ({error.strerror}): set CDONBD_DATA to a writable directory."
        ) from None


def _get_relative_paths(url: str) -> tuple[Path, Path]:
    """Return the cache path of `url` and its full path, <host>/<URL path>.

    They are equal up to `MAX_PATH_LENGTH`. Above it, a hash replaces the directories in the cache path.
    """
    parts = urlsplit(url)
    segments = [segment for segment in unquote(parts.path).replace("\\", "/").split("/") if segment]
    if parts.scheme not in ("http", "https") or not parts.netloc or not segments or ".." in segments:
        raise CdonbdError(f"{url} is not a valid HTTP(S) URL of a file.")
    full_path = Path(parts.netloc, *segments)
    digest = hashlib.sha256(full_path.parent.as_posix().encode()).hexdigest()
    short_path = Path(parts.netloc, digest[:12], full_path.name)
    return full_path if len(str(full_path)) <= MAX_PATH_LENGTH else short_path, full_path


def _get_sidecar_path(file: Path, suffix: str) -> Path:
    return file.with_name(f".{file.name}.{suffix}")


def _is_intact(file: Path, checksum: str | None) -> bool:
    """Return whether `file` is non-empty and matches `checksum`, or the recorded checksum if that is None."""
    if not file.is_file() or not file.stat().st_size:
        return False
    if checksum is None and (checksum_file := _get_sidecar_path(file, "sha256")).is_file():
        checksum = "sha256:" + checksum_file.read_text("ascii", "replace")
    algorithm, _, digest = (checksum or "").lower().partition(":")
    return not checksum or hash_file(file, algorithm) == digest


def _download_with_retries(url: str, target: Path, checksum: str | None) -> Path:
    """Download `url` to `target`. Rate limits and transient errors have separate retry counts."""
    retry_delays = list(RETRY_DELAYS)
    backoff_delays = list(BACKOFF_DELAYS)
    host = urlsplit(url).netloc
    while True:
        _wait_for_rate_limit(host, target.name)
        try:
            return _download(url, target, checksum)
        except RateLimitError:
            if not backoff_delays:
                raise
            backoff_time = time.monotonic() + backoff_delays.pop(0)
            if _retry_times[host] <= time.monotonic():  # the host stated no reset time
                _retry_times[host] = backoff_time
        except TransientError:
            if not retry_delays:
                raise
            time.sleep(retry_delays.pop(0))


def _wait_for_rate_limit(host: str, file_name: str) -> None:
    while (delay := _retry_times[host] - time.monotonic()) > 0:  # another thread may extend the delay
        duration = format_duration(delay)
        if delay > MAX_DELAY:
            raise DownloadError(f"rate limit exceeded. Try again in {duration}; completed downloads are kept")
        ProgressBar.write(
            f"{time.strftime('%H:%M')} Rate limit of {host}: waiting {duration} to download {file_name}. "
            "Completed downloads are kept if you interrupt.",
            get_progress_stream(),
        )
        time.sleep(delay)


def _download(url: str, target: Path, checksum: str | None) -> Path:
    """Make one attempt to download `url` to `target` atomically, under a file lock."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # The lock makes a fixed name safe, so the partial file of a killed process is removed too.
    partial_file = _get_sidecar_path(target, "part")
    with FileLock(_get_sidecar_path(target, "lock")):
        if _is_intact(target, checksum):  # another process has downloaded it
            return target
        try:
            _write_response(url, partial_file, target)
            if not _is_intact(partial_file, checksum):
                is_empty = not partial_file.stat().st_size
                raise TransientError("the server sent an empty file" if is_empty else "checksum mismatch")
            if checksum is None:  # record one, to detect later corruption
                _get_sidecar_path(target, "sha256").write_text(hash_file(partial_file, "sha256"))
            return partial_file.replace(target)
        finally:
            partial_file.unlink(missing_ok=True)


def _write_response(url: str, partial_file: Path, target: Path) -> None:
    host = urlsplit(url).netloc
    try:
        with requests.get(url, stream=True, timeout=TIMEOUTS) as response:
            _reachable_hosts.add(host)
            _check_rate_limit(response, host)
            _check_status(response, url, target)
            size = int(response.headers.get("Content-Length", 0))
            progress_bar = ProgressBar(desc=target.name, total=size, unit="B", unit_scale=True)
            with partial_file.open("wb") as stream, progress_bar:
                for chunk in response.iter_content(2**16):
                    progress_bar.update(stream.write(chunk))
    except requests.RequestException as error:
        if not any(isinstance(argument, MaxRetryError) for argument in error.args):  # the connection was established
            raise TransientError("the transfer was interrupted") from None
        is_tls_error = isinstance(error, requests.exceptions.SSLError)
        reason = "no trusted TLS connection" if is_tls_error else "the host is unreachable"
        # Without a network, retries would only delay the error message.
        error_type = TransientError if host in _reachable_hosts else DownloadError
        raise error_type(reason) from None


def _check_rate_limit(response: requests.Response, host: str) -> None:
    """If `response` is a rate limit, record the reset time that it states for `host`, and raise `RateLimitError`."""
    if response.status_code not in (403, 429, 503):
        return
    headers = response.headers
    delay = 0.0
    with suppress(InvalidHeader, KeyError, ValueError):
        if "Retry-After" in headers:
            delay = Retry().parse_retry_after(headers["Retry-After"])  # seconds or an HTTP date
        elif headers["x-ratelimit-remaining"] == "0":
            delay = max(int(headers["x-ratelimit-reset"]) - time.time(), 0) + RESET_MARGIN
    # GitHub's secondary limit may be a 403 that only its body identifies.
    if delay or response.status_code == 429 or "rate limit" in response.text:
        _retry_times[host] = max(_retry_times[host], time.monotonic() + delay)
        raise RateLimitError("rate limit exceeded. Try again later; completed downloads are kept")


def _check_status(response: requests.Response, url: str, target: Path) -> None:
    """Raise `DownloadError` unless the status code of `response` indicates that its body is the file."""
    status = response.status_code
    if status == 202 or "x-amzn-waf-action" in response.headers:  # AWS WAF, which figshare uses
        raise DownloadError(
            f"the server sent a bot challenge (HTTP {status}), which only a browser can pass. Try again later, or "
            f"save {url} from a browser as {target.relative_to(get_data_directory())} in the data directory"
        )
    if status not in (200, 203):
        error_type = TransientError if status == 408 or status >= 500 else DownloadError
        raise error_type(f"the server returned HTTP {status}")
