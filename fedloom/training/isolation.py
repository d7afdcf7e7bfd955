"""Shielding a computation from torch's process-wide state, and that state from it."""

import contextlib
import datetime
import os
import pickle
import random
import sys
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedloom.core.randomness import GLOBAL_GENERATORS
from fedloom.core.user_errors import is_users_file


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Run with the global generators to ourselves, and on one thread, since a sum's rounding follows the count."""
    with GLOBAL_GENERATORS, contextlib.ExitStack() as restore:
        for each in {torch.device("cpu"), device}:
            restore.callback(set_generator_state, generator_state(each), each)
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if device.type == "cuda":
            restore.enter_context(repeatable_on_cuda())
        yield


@contextlib.contextmanager
def letting_others_draw() -> Iterator[None]:
    """Within `isolated`, while waiting for a worker: let other threads, such as that worker, isolate themselves."""
    torchs = torch.get_rng_state()
    pythons = random.getstate()
    numpys = np.random.get_state()  # noqa: NPY002
    held = 0
    with contextlib.suppress(RuntimeError):  # It is raised once this thread no longer holds the lock.
        while True:
            GLOBAL_GENERATORS.release()
            held += 1
    try:
        yield
    finally:
        for _ in range(held):
            GLOBAL_GENERATORS.acquire()
        if held:
            torch.set_rng_state(torchs)
            random.setstate(pythons)
            np.random.set_state(numpys)  # noqa: NPY002
            torch.set_num_threads(1)


@contextlib.contextmanager
def repeatable_on_cuda() -> Iterator[None]:
    """Use only CUDA kernels that repeat their bits, and full float32, since TF32 keeps only three digits."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    cudnn: Any = torch.backends.cudnn
    settings = [(owner, "fp32_precision", "ieee") for owner in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)]
    with contextlib.ExitStack() as restore:
        for owner, name, value in (*settings, (cudnn, "deterministic", True), (cudnn, "benchmark", False)):
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        was_on = torch.are_deterministic_algorithms_enabled()
        only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
        restore.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
        torch.use_deterministic_algorithms(True, warn_only=True)
        restore.enter_context(sdpa_kernel(SDPBackend.MATH))  # The fused attention does not repeat its bits.
        yield


def is_available(device: str) -> bool:
    return bool(torch.get_device_module(device).is_available())


def widest_float(device: torch.device) -> torch.dtype:
    """The widest float that the device has: float64, but for Apple's GPUs."""
    return torch.float32 if device.type == "mps" else torch.float64


def seed_globals(generator: np.random.Generator, device: torch.device) -> None:
    """Seed the global generators, which dropout, initial weights and users' code draw from.

    Call it under `isolated`.
    """
    seed = int(generator.integers(2**63))
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def generator_state(device: torch.device) -> Tensor:
    """The state of the global generator that draws on this device."""
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def set_generator_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def watching_draws() -> Iterator[list[str]]:
    """Yield a list that names what the block drew from outside torch: a generator, the clock or a file.

    Python's generators are watched by this thread's calls, and not by their state, since other threads use them too.
    Draws during an import do not count: they would make the answer depend on what the process has done before.
    """
    drawn: list[str] = []

    def watch(frame: FrameType, event: str, function: object) -> None:
        source = _source_of_draws(function, frame) if event == "c_call" else None
        if source and not any(each.f_code.co_name == "_find_and_load" for each, _ in traceback.walk_stack(frame)):
            drawn[:] = [source]

    def numpys_state() -> bytes:
        return pickle.dumps(np.random.get_state())  # noqa: NPY002

    profiler = sys.getprofile()
    before = numpys_state()
    sys.setprofile(watch)
    try:
        yield drawn
    finally:
        # cProfile's is no function, and puts itself back.
        getattr(profiler, "enable", lambda: sys.setprofile(profiler))()
    if numpys_state() != before:
        drawn.append("NumPy's random generator")


def _source_of_draws(function: object, caller: FrameType) -> str | None:
    """The name of what a built-in function uses, if that may be different at each call."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, random.Random):
        return "Python's random generator"
    if function is os.urandom:
        return "the system's random generator"
    if function is os.putenv:
        return "the environment"
    if function is time.sleep:  # It returns nothing, so no result can depend on it.
        return None
    is_clock = owner is time or owner is datetime.datetime
    # Libraries use both for their logs.
    if (is_clock or function is open) and not _is_librarys(caller.f_code.co_filename):
        return "the clock" if is_clock else "a file"
    return None


def _is_librarys(file: str) -> bool:
    return file.endswith(".py") and not is_users_file(file)
