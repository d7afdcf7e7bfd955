"""Refusing runs in which data would reach the server without passing the noise or the masks."""

import logging
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from fedloom.aggregation.privacy.options import AnyPrivacy
from fedloom.aggregation.stage import RunPlan, Stage, State
from fedloom.core.errors import InputError
from fedloom.core.messages import ClientResult, ClientTask
from fedloom.data.ragged import ragged
from fedloom.data.shards import Shards
from fedloom.training.checks import changes_in_training
from fedloom.training.private import changed_without_noise
from fedloom.training.setup import TrainingSetup

log = logging.getLogger(__name__)

_FOR_NORMS = "Use GroupNorm or LayerNorm, which keep no statistics, or name the layer in model.frozen."
_FIXED = "fixed_buffers"

Cover = Literal["noise", "masks"]


@dataclass
class FixedBuffers(Stage):
    """The stage that refuses buffers which learn from the data, since noise and masks cover only the update."""

    setup: TrainingSetup
    cover: Cover

    def start(self, state: State, plan: RunPlan) -> None:
        _refuse_buffer_that_learns(self.setup, self.cover)
        state[_FIXED] = 1.0

    def thresholds(self, state: State) -> dict[str, float]:
        # A stored run may have begun without this stage, and goes on as it began.
        return {_FIXED: state[_FIXED]} if _FIXED in state else {}

    def apply(self, task: ClientTask, result: ClientResult) -> None:
        """Catch a buffer that changes only on real data, or that the client's own code writes."""
        if _FIXED not in task.thresholds:
            return
        for slot in self.setup.layout.shared.buffers:
            if not np.array_equal(result.buffers[slot.span], task.buffers[slot.span], equal_nan=True):
                raise InputError(_leaks(self.setup, slot.name, self.cover))


def check_server_rows(shards: Shards, privacy: AnyPrivacy) -> None:
    """Raise InputError if the server has rows of those whom the run's ε is to protect. Any others count as public."""
    if shards.server is None or not privacy.has_epsilon:
        return
    if shards.server_has_users_rows:
        raise InputError(
            f"`privacy: {privacy.type}` does not go with data.server.examples here: the server would hold the users' "
            "own rows without noise, and ε would not cover them. Give it public rows, by data.server.source or "
            "Data(server=…)."
        )
    log.warning("ε does not cover the server's rows. They are taken as a public set that no client holds.")


def refuse_leaks(setup: TrainingSetup, privacy: AnyPrivacy) -> None:
    """Raise InputError if the model would tell the server more than the run's ε allows."""
    if privacy.has_epsilon:
        _refuse_buffer_that_learns(setup, "noise")
    if privacy.type != "example":
        return
    for name, part in setup.train_mode().named_modules():
        if isinstance(part, _BatchNorm) and (part.training or part.running_mean is None):
            raise InputError(f"privacy: example needs each example's own gradient, and {name} mixes them. {_FOR_NORMS}")
        if getattr(part, "max_norm", None):
            raise InputError(changed_without_noise(f"the rows of {name} that it looks up, under max_norm"))
    changed = _changes(setup)
    if changed:
        raise InputError(changed_without_noise(changed[0]))


def _refuse_buffer_that_learns(setup: TrainingSetup, cover: Cover) -> None:
    """Refuse a buffer that travels and that training changes. A constant one, such as a mask, tells nothing."""
    travelling = [slot.name for slot in setup.layout.shared.buffers]
    if not travelling:
        return
    for name in _changes(setup):
        if name in travelling:
            raise InputError(_leaks(setup, name, cover))


def _leaks(setup: TrainingSetup, buffer: str, cover: Cover) -> str:
    option = "privacy" if cover == "noise" else "aggregation: secure"
    owner = buffer.rpartition(".")[0]
    is_norm = isinstance(setup.module.get_submodule(owner), _NormBase)
    mend = _FOR_NORMS if is_norm else f"Take that change out of the model, or name '{owner or buffer}' in model.frozen."
    return f"{option}: the model's buffer {buffer} learns from the data, and would be sent without {cover}. {mend}"


def _changes(setup: TrainingSetup) -> list[str]:
    """The names of what a training pass on made-up rows changes in the model."""
    spec = setup.spec
    made_up = np.arange(4 * np.prod(spec.input_shape)).reshape(4, *spec.input_shape) % (spec.vocabulary or 7)
    if setup.pads:
        made_up = ragged(list(made_up[:, :16]))
    return list(changes_in_training(setup, made_up))
