"""Limits on what fedloom reads, so that a damaged or hostile file cannot fill the disk or the memory."""

from fedloom.core.errors import InputError
from fedloom.core.memory import memory_limit

MIB = 2**20
GIB = 2**30

FILE_BYTES = 32 * GIB
IN_MEMORY_BYTES = 2 * GIB
"""The limit for a file that is read whole: an image, a play, a tokenizer."""
LINE_CHARACTERS = 16_000_000
"""The limit for a line of a table, or one example in JSON."""
FILES = 2_000_000
FOLDER_DEPTH = 16
JSON_DEPTH = 16
IMAGE_PIXELS = 64_000_000
CLASSES = 100_000
CATEGORIES = 1000
EXPANSION = 200
FREE_EXPANSION_BYTES = 64 * MIB
"""Below this size, no ratio of compression is suspect."""


def check_size(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{name} is larger than the limit of {limit / GIB:g} GiB. Split it into several files.")


def check_memory(what: str, size: int, fix: str) -> None:
    limit = memory_limit()
    if size > limit:
        raise InputError(
            f"{what} would take {size / GIB:,.1f} GiB, more than this machine's memory, of which this process may "
            f"use {limit / GIB:,.1f} GiB. {fix}."
        )


def check_expansion(name: str, packed: int, unpacked: int, fix: str = "unpack it yourself and give that path") -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, EXPANSION * packed):
        raise InputError(
            f"{name} expands to more than {EXPANSION} times its size, which is the limit. If you trust it, {fix}."
        )


def check_listing(name: str, files: int, depth: int) -> None:
    if files > FILES:
        raise InputError(f"{name} holds more than the limit of {FILES:,} files. Give a folder inside it.")
    if depth > FOLDER_DEPTH:
        raise InputError(f"{name} nests folders deeper than the limit of {FOLDER_DEPTH}. Give a folder inside it.")
