"""Decoding a user's file, whether it was saved as UTF-8, UTF-16 or Windows-1252."""

import contextlib
import io
from collections.abc import Iterator
from typing import BinaryIO

from fedloom.core.errors import InputError

_SAMPLE_BYTES = 2**20
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def decode(raw: bytes, name: str) -> str:
    """The text of a file, with no byte-order mark and a plain newline at each line's end."""
    encoding = encoding_of(io.BytesIO(raw), name)
    with as_text(io.BytesIO(raw), encoding, name) as text:
        return text.read()


def encoding_of(stream: BinaryIO, name: str) -> str:
    """The encoding of a file, as chardet finds it in the first block that is more than ASCII."""
    import chardet

    blocks = iter(lambda: stream.read(_SAMPLE_BYTES), b"")
    sample = next((block for block in blocks if not block.isascii() or 0 in block), b"")
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=_SAMPLE_BYTES)["encoding"]
    if encoding is None:
        raise _not_text(name)
    return encoding


@contextlib.contextmanager
def as_text(stream: BinaryIO, encoding: str, name: str) -> Iterator[io.TextIOWrapper]:
    """A stream as text. Bytes that its encoding does not have are refused when they are reached."""
    try:
        with io.TextIOWrapper(stream, encoding) as text:
            yield text
    except UnicodeDecodeError:
        raise _not_text(name) from None


def _not_text(name: str) -> InputError:
    return InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252, or mixes them. Save it as UTF-8.")
