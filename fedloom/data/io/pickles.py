"""Reading a pickle of plain values and arrays. No code that it names is imported or run."""

import io
import pickle
import pickletools
from typing import Any

import numpy as np

from fedloom.core.errors import InputError
from fedloom.core.numeric import Array
from fedloom.data.io.files import File, damaged


def load_plain_dict(file: File, raw: bytes | None = None) -> dict[str, Any]:
    """A pickled dict of lists, numbers, text and arrays of numbers, from Python 2 or 3.

    `raw` is the pickle, where that is only a part of the file. NumPy may have wrapped the dict in an array.
    """
    raw = file.read() if raw is None else raw
    try:
        # The unpickler reserves memory by the numbers that it is told, so they are first held against the file.
        for opcode, argument, _ in pickletools.genops(raw):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(raw):
                raise ValueError("an index is out of range")
        loaded = _Unpickler(io.BytesIO(raw), encoding="bytes").load()
        if isinstance(loaded, _Array):
            loaded = loaded.value
        return {text_of(key): value.value if isinstance(value, _Array) else value for key, value in loaded.items()}
    except _Forbidden as name:
        raise InputError(f"{file} names {name}, and is not loaded: a pickle may hold only plain arrays.") from None
    except (pickle.UnpicklingError, ValueError, TypeError, EOFError, AttributeError, LookupError, OverflowError):
        raise damaged(file) from None


def text_of(value: object) -> str:
    """Text, which Python 2 pickled as bytes."""
    if not isinstance(value, str | bytes):
        raise TypeError("not text")
    return value.decode("latin-1") if isinstance(value, bytes) else value


class _Forbidden(Exception):
    """A pickle names a function or a class that arrays do not need."""


class _Dtype:
    """A stand-in for numpy.dtype, whose own state could make raw bytes pass for objects."""

    def __init__(self, code: object) -> None:
        self.dtype = np.dtype(text_of(code))
        if self.dtype.kind not in "biufO":
            raise _Forbidden(f"an array of {self.dtype}")

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(">" if text_of(state[1]) == ">" else "<")


class _Array:
    """A stand-in for numpy.ndarray."""

    value: Any
    """The array or, if it has no axes and holds an object, that object."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, raw = state
        if dtype.dtype.hasobject and shape == ():
            (self.value,) = raw
        else:
            self.value = _from_buffer(raw, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(raw: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> Array:
    if dtype.dtype.hasobject:
        raise _Forbidden("an array of object")
    return np.frombuffer(raw, dtype.dtype).reshape(shape, order=order)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """A stand-in for what the pickle names. It is new each time, since a pickle can set attributes on it."""
        match module.partition(".")[0], name:
            case "numpy", "_reconstruct" | "ndarray":
                return lambda *_: _Array()
            case "numpy", "dtype":
                return lambda code, *_: _Dtype(code)
            case "numpy", "_frombuffer":
                return lambda *arguments: _from_buffer(*arguments)
            case "numpy", "scalar":
                return lambda dtype, raw: _from_buffer(raw, dtype, (), "C").item()
            case "_codecs", "encode":  # how Python 3 writes bytes for Python 2
                return lambda text, _: str.encode(text, "latin-1")
        raise _Forbidden(f"{module}.{name}")
