"""Refusing rows with NaN or infinity, unless the user's model and loss deal with them."""

import torch

from fedloom.core.errors import InputError
from fedloom.data.shards import Shards, Split
from fedloom.training.isolation import isolated
from fedloom.training.objectives import main_output
from fedloom.training.setup import TrainingSetup

_ROWS_TRIED = 16


def check_missing_values(setup: TrainingSetup, shards: Shards) -> None:
    """Raise InputError if an incomplete row makes the loss NaN. It would cost a client's uploads, or spoil a score."""
    for incomplete in shards.incomplete:
        split: Split = getattr(shards, incomplete.split)
        # Among others, since a loss that leaves out missing targets needs some that are there.
        rows = [(incomplete.row + step) % len(split) for step in range(_ROWS_TRIED)]
        if not _is_finite(setup, split, rows):
            raise InputError(
                f"{incomplete.described} holds NaN or infinity, and the model or the loss passes that on. "
                "Fill those values in, or leave such rows out."
            )
    if shards.unseen is not None:
        check_missing_values(setup, shards.unseen)


def _is_finite(setup: TrainingSetup, split: Split, rows: list[int]) -> bool:
    with isolated(setup.device), torch.no_grad():
        start = setup.layout.read(setup.module)
        setup.module.eval()
        outputs = setup.forward(split.x[rows])
        setup.layout.write(setup.module, *start)
        if main_output(outputs).isnan().any():
            return False
        return bool(setup.loss(outputs, setup.targets(split.y[rows])).isfinite())
