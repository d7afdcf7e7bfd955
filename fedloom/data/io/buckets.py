"""Files on S3, copied to this machine once for each version."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fedloom.core.errors import InputError
from fedloom.data.io import limits
from fedloom.data.io.files import File, Progress, cache_folder, is_junk
from fedloom.storage.store import Store, temporary_path

_THREADS = 8


def list_bucket(url: str, option: str) -> list[File]:
    """The object at `url`, or else those under it. Their local paths do not exist until `copy_to_cache`."""
    key = url.removeprefix("s3://").rstrip("/")
    objects = Store(url).find()
    if key in objects:
        return [_file(key.rpartition("/")[2], url, objects[key])]
    files = []
    for path, details in objects.items():
        name = path.removeprefix(f"{key}/")
        if name and not name.endswith("/") and not is_junk(name):
            files.append(_file(name, f"s3://{path}", details))
    if not files:
        raise InputError(f"{option}: there is nothing at {url}. Check the bucket and the key.")
    limits.check_listing(url, len(files), max(file.name.count("/") for file in files))
    return files


def copy_to_cache(files: list[File], progress: Progress) -> tuple[File, ...]:
    """Copy those of the files that are on S3 and not yet in the cache, and return them all."""
    missing = [file for file in files if file.path.parent == cache_folder("s3") and not file.path.exists()]
    pool = ThreadPoolExecutor(_THREADS)
    done = 0
    try:
        for size in pool.map(_copy, missing):
            done += size
            progress(missing[0].name if len(missing) == 1 else f"{len(missing):,} files", done, None)
    finally:
        pool.shutdown(cancel_futures=True)
    return tuple(files)


def _file(name: str, url: str, details: dict[str, Any]) -> File:
    limits.check_size(url, details["size"], limits.FILE_BYTES)
    version = [os.environ.get("AWS_ENDPOINT_URL"), url, details["size"], details.get("ETag")]
    return File(name, cache_folder("s3") / hashlib.sha256(repr(version).encode()).hexdigest(), url)


def _copy(file: File) -> int:
    folder, _, name = file.origin.rpartition("/")
    with temporary_path(file.path.parent) as temporary:
        Store(folder).get_file(name, temporary)
        return temporary.replace(file.path).stat().st_size
