import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fedloom.core.caching import cached_property

ROOT = Path(__file__).parents[2]


def test_two_objects_compute_one_property_at_once_and_keep_it():
    meeting = threading.Barrier(2, timeout=10)

    class Waiting:
        @cached_property
        def place(self):
            return meeting.wait()

    both = [Waiting(), Waiting()]
    with ThreadPoolExecutor(2) as threads:
        places = list(threads.map(lambda each: each.place, both))
    assert sorted(places) == [0, 1]
    assert [each.place for each in both] == places


def test_the_source_takes_no_cached_property_with_a_lock():
    pythons = re.compile(r"@functools\.cached_property|from functools import .*cached_property")
    files = [file for folder in ("fedloom", "flows", "tasks") for file in (ROOT / folder).rglob("*.py")]
    # The hash only looks for Python's in the user's classes.
    assert {file.name for file in files if pythons.search(file.read_text())} == {"caching.py", "object_hash.py"}
