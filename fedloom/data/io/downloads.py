"""Downloading files from the web into the cache, with retries and mirrors. One that is cut short resumes."""

import hashlib
import itertools
import math
import time
from collections.abc import Callable
from datetime import timedelta
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from filelock import FileLock

from fedloom.core.environment import bypass_proxy_for_loopback, make_folder
from fedloom.core.errors import InputError, RunError, explain_full_disk
from fedloom.core.retry import root_cause, tls_problem
from fedloom.data.io import limits
from fedloom.data.io.files import File, Progress, cache_folder, sha256_of
from fedloom.storage.failures import is_transient_status
from fedloom.storage.store import temporary_path
from fedloom.storage.turns import turn_at

TIMEOUT_S = 30.0
PAUSES_S = (0.0, 1.0, 4.0)
"""The pause before each round of attempts."""

_HEADERS = {"Accept-Encoding": "identity"}
_CHUNK_BYTES = 2**16


class _PermanentError(Exception):
    """A failure that another attempt would only repeat."""


class _TlsError(_PermanentError):
    """A permanent failure for which the server is to blame, and not the address."""


class _WrongChecksum(Exception):
    """What a mirror sent is not the published file."""


def download(urls: list[str], sha256: str | None, option: str, progress: Progress) -> File:
    """Download a file from the first of its mirrors that works. With a checksum, a cached copy needs no network."""
    name = unquote(urlsplit(urls[0]).path.rpartition("/")[2]) or "download"
    bypass_proxy_for_loopback()
    errors: dict[str, Exception] = {}
    for pause_s in PAUSES_S:
        remaining = [url for url in urls if not isinstance(errors.get(url), _PermanentError)]
        if remaining:
            time.sleep(pause_s)
        for url in remaining:
            try:
                return File(name, _retrieve(url, sha256, partial(progress, name)), urls[0])
            except InputError:
                raise
            except (ValueError, requests.TooManyRedirects):
                errors[url] = _PermanentError("is not a valid address")
            except (_PermanentError, requests.RequestException, _WrongChecksum) as error:
                problem = tls_problem(error)
                errors[url] = _TlsError(problem) if problem else error
    causes = "; ".join(f"{url} {_describe(error)}" for url, error in errors.items())
    if not sha256 and type(errors[urls[0]]) is _PermanentError:
        raise InputError(f"{option}: {causes}. Give the address of the file itself, or of an archive.")
    advice = f", or give a copy as {option}" if sha256 else f" and {option}"
    raise RunError(f"Cannot download {name}: {causes}. Check the network{advice}.")


def _retrieve(url: str, sha256: str | None, report: Callable[[int, int | None], None]) -> Path:
    folder = cache_folder("downloads")
    key, version = (sha256, None) if sha256 else _key_and_version(url)
    with explain_full_disk(folder):
        if key is None:  # Nothing would show whether two pieces are of the same file.
            with temporary_path(folder) as temporary:
                _transfer(url, temporary, None, report)
                return temporary.replace(folder / sha256_of(temporary))

        path = folder / key
        piece = folder / f".{key}.part"
        make_folder(folder)
        with FileLock(folder / f".{key}.lock"), turn_at(path, math.inf):
            if path.exists() and (not sha256 or sha256_of(path) == sha256):
                return path
            most = _size(piece)
            while True:
                try:
                    _transfer(url, piece, version, report)
                    break
                except requests.RequestException:
                    # An attempt that got further than any before is not counted as a failure.
                    if _size(piece) <= most:
                        raise
                    most = _size(piece)
            if sha256 and sha256_of(piece) != sha256:
                piece.unlink()
                raise _WrongChecksum
            return piece.replace(path)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _transfer(url: str, piece: Path, version: str | None, report: Callable[[int, int | None], None]) -> None:
    """Fetch what `piece` still lacks, or the whole file again if the server offers no less."""
    done = _size(piece)
    rest = {}
    if done:
        rest["Range"] = f"bytes={done}-"
        if version:
            rest["If-Range"] = version
    with requests.get(url, headers=_HEADERS | rest, timeout=TIMEOUT_S, stream=True) as response:
        status = response.status_code
        resumes = status == 206 and response.headers.get("Content-Range", "").startswith(f"bytes {done}-")
        if done and status in (206, 416) and not resumes:
            piece.unlink()
            _transfer(url, piece, version, report)
            return
        if is_transient_status(status):
            response.raise_for_status()
        if status != 200 and not (done and resumes):
            raise _PermanentError(f"answered {status} {response.reason}")
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise _PermanentError("is a web page")
        # Some servers call a .gz file's compression an encoding, and requests would undo it.
        response.raw.headers.discard("Content-Encoding")
        if not resumes:
            done = 0
        length = response.headers.get("Content-Length", "")
        total = done + int(length) if length.isdecimal() else None
        with piece.open("ab" if resumes else "wb") as file:
            for chunk in itertools.chain([b""], response.iter_content(_CHUNK_BYTES)):
                done += file.write(chunk)
                limits.check_size(url, total or done, limits.FILE_BYTES)
                report(done, total)


def _key_and_version(url: str) -> tuple[str | None, str | None]:
    """A name for the cached copy that is sure to change when the file does, and the header that it rests on, if any."""
    response = requests.head(url, headers=_HEADERS, timeout=TIMEOUT_S, allow_redirects=True)
    headers = response.headers if response.ok else {}
    version = headers.get("ETag")
    try:
        if not version:
            # Dates count whole seconds, so a fresh file could change again under the same one.
            age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
            version = headers["Last-Modified"] if age > timedelta(minutes=1) else None
    except (KeyError, ValueError, TypeError):
        return None, None
    key = hashlib.sha256(f"{url} {version} {headers.get('Content-Length')}".encode()).hexdigest()
    return key if version else None, version


def _describe(error: Exception) -> str:
    if isinstance(error, requests.RequestException):
        return f"failed ({root_cause(error)})"
    return str(error) if isinstance(error, _PermanentError) else "sent a file with the wrong checksum"
