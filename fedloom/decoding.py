"""Bytes of a user's file as text."""

from charset_normalizer import from_bytes

from fedloom.errors import InputError


def decode(raw: bytes, name: str) -> str:
    best = from_bytes(raw, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if best is None:
        raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(best)
