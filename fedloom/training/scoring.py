"""Scoring a model on held-out rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fedloom.core.numeric import Array
from fedloom.data.ragged import padded_size
from fedloom.training.objectives import main_output
from fedloom.training.setup import TrainingSetup
from fedloom.training.threshold import threshold_of

_NUMBERS_PER_BATCH = 2**17
_ROWS_PER_BATCH = 1024
_PADDED_ROWS_PER_BATCH = 64
# Beyond this, as with a language model, the user's loss is the mean over batches.
_MOST_OUTPUTS_FOR_A_LOSS = 2**26


@dataclass(frozen=True)
class Scores:
    """How a model did on some rows."""

    loss_sum: float
    """Each row's loss times its weight, summed."""
    by_row: Array
    """The objective's score of each row."""
    weights: Array
    """How much each row counts: 1, or the number of its tokens that are not ignored."""
    threshold: float
    """The value above which an output says yes: 0 for a logit, ½ for a probability."""
    outputs: Tensor | None
    """The output that is scored, if a metric needs it."""
    all_outputs: Any
    """All that the model returned, if the user's loss needs it and it has an entry for each row."""
    surprise: float = 0.0
    """Σ −log p(target), where the objective has a perplexity."""
    is_finite: bool = True
    """False if the model gave an output that is no number. It then has no score."""

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        def join(trees: list[Any]) -> Any:
            return None if any(each is None for each in trees) else tree_map(_concatenate, *trees)

        return cls(
            sum(part.loss_sum for part in parts),
            np.concatenate([part.by_row for part in parts]),
            np.concatenate([part.weights for part in parts]),
            parts[0].threshold,
            join([part.outputs for part in parts]),
            join([part.all_outputs for part in parts]),
            sum(part.surprise for part in parts),
            all(part.is_finite for part in parts),
        )

    @property
    def kept_outputs(self) -> Tensor:
        assert self.outputs is not None
        return self.outputs

    @property
    def weight(self) -> int:
        return int(self.weights.sum())

    @property
    def score_sum(self) -> float:
        return float((self.by_row.astype(np.float64) * self.weights).sum())

    def loss(self, setup: TrainingSetup, y: Array, in_own_units: bool = True) -> float:
        """The loss of all rows as one batch. A user's loss, such as one that weights classes, need be no plain mean."""
        if self.all_outputs is None:
            return self.loss_sum / max(self.weight, 1)
        with torch.no_grad():
            outputs = tree_map_only(Tensor, lambda each: each.to(setup.device), self.all_outputs)
            return float(setup.loss(outputs, setup.targets(y, in_own_units)))


def needs_outputs_for_loss(setup: TrainingSetup, y: Array) -> bool:
    """Whether the loss over these targets is taken of all their outputs at once, as a user's is."""
    return setup.own_loss is not None and padded_size(y) * setup.spec.outputs <= _MOST_OUTPUTS_FOR_A_LOSS


@torch.no_grad()
def score(setup: TrainingSetup, x: Array, y: Array, keep_outputs: bool, in_own_units: bool = True) -> Scores:
    """Score `setup.module` on these rows, in the targets' own units or in those of training."""
    spec = setup.spec
    setup.module.eval()
    targets_per_row = padded_size(y) // max(len(y), 1)
    widest = max(math.prod(spec.input_shape), targets_per_row * spec.outputs)
    most_rows = _PADDED_ROWS_PER_BATCH if setup.pads else _ROWS_PER_BATCH
    batch = min(max(_NUMBERS_PER_BATCH // widest, 4), most_rows)
    parts: list[Scores] = []
    for start in range(0, len(y), batch):
        targets = setup.targets(y[start : start + batch], in_own_units)
        outputs = tree_map_only(Tensor, _widened, setup.forward(x[start : start + batch]))
        if in_own_units:
            outputs = setup.target_view.in_own_units(outputs)
        plain = setup.target_view.plain(targets)
        if not setup.objective.are_finite(main_output(outputs), plain):
            return _not_finite(len(y))
        threshold = parts[0].threshold if parts else threshold_of(setup, outputs, plain)
        parts.append(_score_batch(setup, outputs, targets, threshold, keep_outputs))
    return Scores.joined(parts)


def _score_batch(setup: TrainingSetup, outputs: Any, targets: Tensor, threshold: float, keep_outputs: bool) -> Scores:
    objective = setup.objective
    main = main_output(outputs)
    plain = setup.target_view.plain(targets)
    weights = objective.row_weights(plain)
    by_row = objective.row_scores(main, plain, threshold).cpu().numpy()
    surprise = objective.surprise(main, plain) or 0.0
    loss_sum = float(setup.loss(outputs, targets)) * int(weights.sum()) if weights.any() else 0.0
    kept = main.cpu() if keep_outputs else None
    whole = _by_row(outputs, len(targets)) if keep_outputs and setup.own_loss is not None else None
    return Scores(loss_sum, by_row, weights, threshold, kept, whole, surprise)


def _not_finite(rows: int) -> Scores:
    return Scores(
        math.nan, np.full(rows, np.nan, np.float32), np.ones(rows, np.int64), 0.0, None, None, is_finite=False
    )


def _widened(output: Tensor) -> Tensor:
    """Half-precision outputs, as autocast gives them, in float32."""
    return output.float() if output.is_floating_point() and output.itemsize < 4 else output


def _by_row(outputs: Any, rows: int) -> Any:
    """The outputs on the CPU, if those of several batches can be joined."""
    is_by_row = all(
        each is None or (isinstance(each, Tensor) and each.shape[:1] == (rows,)) for each in tree_leaves(outputs)
    )
    return tree_map_only(Tensor, Tensor.cpu, outputs) if is_by_row else None


def _concatenate(*leaves: Any) -> Tensor | None:
    if leaves[0] is None:
        return None
    if len({leaf.shape[1:] for leaf in leaves}) > 1:  # Each batch was padded to its own longest row.
        return nn.utils.rnn.pad_sequence([row for leaf in leaves for row in leaf], batch_first=True)
    return torch.cat(leaves)
