"""Checking, before a run starts, that its copies of the model fit this machine's memory."""

import logging
from dataclasses import dataclass

import numpy as np
import psutil
from torch import nn

from fedloom.aggregation.aggregators import GatheringAggregator
from fedloom.aggregation.optimizers import Moments, Optimizer
from fedloom.aggregation.server_step import optimizers_by_parameter
from fedloom.core.errors import InputError
from fedloom.core.executor import Capacity, Executor
from fedloom.model_stores.settings import RunSettings
from fedloom.training.options import Sgd

log = logging.getLogger(__name__)

# Bytes, as measured: all the processes of a run whose model is tiny.
_WITHOUT_A_MODEL = 1.2e9
_NOT_WORTH_CHECKING = 2**24


@dataclass(frozen=True)
class _Use:
    """Bytes that a run holds for one purpose, at its peak."""

    likely: float
    certain: float = 0
    """How many of them it cannot do without, in a round that trains and steps."""
    advice: str | None = None
    """How to save them."""


def check_memory(settings: RunSettings, module: nn.Module, has_client: bool, executor: Executor) -> None:
    """Refuse a run that surely cannot fit, and warn of one that may not. A GPU's own memory is not counted."""
    size = sum(each.nbytes for each in module.parameters())
    if settings.options.server.shards or size * (settings.plan.usual_uploads or 1) < _NOT_WORTH_CHECKING:
        return
    capacity = executor.capacity()
    uses = _uses(settings, module, has_client, capacity)
    likely = _WITHOUT_A_MODEL + sum(use.likely for use in uses)
    certain = sum(use.certain for use in uses)
    free = min(capacity.memory, psutil.virtual_memory().available + size + _WITHOUT_A_MODEL)
    if likely <= free:
        return
    uses.sort(key=lambda use: -use.likely)
    advice = ", or ".join([use.advice for use in uses if use.advice and use.likely][:3])
    model = f"With a model of {sum(each.numel() for each in module.parameters()) / 1e6:,.0f} million weights"
    has_whole_machine = capacity.memory == psutil.virtual_memory().total
    if certain > capacity.memory + (psutil.swap_memory().total if has_whole_machine else 0):
        raise InputError(
            f"{model}, this run needs at least {certain / 1e9:,.1f} GB of memory, and likely {likely / 1e9:,.1f}. "
            f"This machine has {capacity.memory / 1e9:,.1f}. To need less, {advice}."
        )
    log.warning(
        "%s, this run needs about %.1f GB of memory, and %.1f are free. To need less, %s.",
        *(model, likely / 1e9, free / 1e9, advice),
    )


def _uses(settings: RunSettings, module: nn.Module, has_client: bool, capacity: Capacity) -> list[_Use]:
    options = settings.options
    uploads = settings.plan.usual_uploads
    sizes = {name: each.nbytes for name, each in module.named_parameters() if each.requires_grad}
    weights = sum(sizes.values())
    frozen = sum(each.nbytes for each in module.parameters() if not each.requires_grad)
    optimizers = optimizers_by_parameter(options.server, list(sizes))
    moments = {name: sizes[name] * _count_moments(each) for name, each in optimizers.items()}

    # A worker has the weights and their gradients, and as many more copies as the options add, with their temporaries.
    busy = min(capacity.workers, uploads or capacity.workers) * capacity.are_local
    in_training = weights if busy and settings.device == "cpu" else 0
    local = options.train.optimizer
    states = int(local.momentum > 0) if isinstance(local, Sgd) else 4
    has_stages = options.privacy.type != "none" or options.update != type(options.update)()
    extras = 2 * bool(options.train.proximal_mu) + 2 * has_stages + 4 * has_client
    per_worker = 2 * weights + (states + extras) * in_training

    gathers = isinstance(options.aggregation, GatheringAggregator)
    has_tables = any(isinstance(part, nn.Embedding) and 2 * part.weight.nbytes > weights for part in module.modules())
    smaller = "freeze layers with model.frozen, or use a smaller model"
    return [
        # The model, the round's total, and an update or the next model.
        _Use(3 * weights, 2 * weights, "split the tables among machines with server.shards" if has_tables else smaller),
        _Use(2 * frozen),
        _Use(
            sum(moments.values()),
            sum(size for name, size in moments.items() if not optimizers[name].is_lazy),
            "set server.optimizer to sgd",
        ),
        _Use(2 * gathers * (uploads or 1) * weights, 0, "take fewer clients a round, or set aggregation to mean"),
        _Use(2 * weights * bool(busy) + extras * in_training),
        _Use(states * in_training, 0, "set train.optimizer to sgd without momentum"),
        _Use(max(busy - 1, 0) * per_worker, 0, "lower --workers"),
    ]


def _count_moments(optimizer: Optimizer) -> int:
    moments: Moments = {}
    optimizer.step(np.zeros(1), np.zeros(1), moments, 1)
    return len(moments)
