"""The files that a user's partition reads, which decide its shards as its code does."""

import contextlib
import json
from collections.abc import Callable

from fedloom.core import reads, user_code
from fedloom.core.errors import InputError
from fedloom.data.io.files import cache_folder
from fedloom.storage.store import Store


def hashes_read_by(factory: str, recipe: str, call_it: Callable[[], object]) -> list[str]:
    """The hashes of the files that a partition reads under the recipe with this digest.

    Only calling it tells, and that takes reading the data. So the answer is kept for as long as those files stay.
    """
    cache = Store(str(cache_folder("partitions")))
    with contextlib.suppress(OSError, ValueError, InputError):
        known: dict[str, str] = json.loads(cache.read(recipe))
        if all(reads.content_hash(path) == digest for path, digest in known.items()):
            return sorted(known.values())
    call_it()
    files = {path: min(seen) for path, seen in user_code.files_read_by_function(factory).items()}
    with contextlib.suppress(OSError, InputError):  # The home may be read-only.
        cache.write(recipe, json.dumps(files).encode())
    return sorted(files.values())
