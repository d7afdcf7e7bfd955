"""The scorer: every metric of the run, for any model on any rows."""

import math
from collections.abc import Sequence

import numpy as np

from fedloom.core import user_code
from fedloom.core.errors import InputError
from fedloom.core.numeric import Array
from fedloom.core.randomness import stream
from fedloom.options.stopping import EvaluationOptions
from fedloom.training.isolation import isolated, seed_globals
from fedloom.training.objectives import METRICS_BY_LABEL
from fedloom.training.scoring import Scores, needs_outputs_for_loss
from fedloom.training.setup import TrainingSetup
from fedloom.training.targets import Paired

BACKDOOR = "backdoor"
"""The split of the test rows that have a backdoor's trigger. Only its accuracy means anything."""


class Scorer:
    """Makes the run's metrics of what the workers found, whether for the global model, a peer's or personal ones."""

    def __init__(self, options: EvaluationOptions, setup: TrainingSetup, seed: int) -> None:
        self._setup = setup
        self._seed = seed
        by_label = [each for each in options.metrics if each in METRICS_BY_LABEL]
        references = [each for each in options.metrics if each not in METRICS_BY_LABEL]
        built_in = list(dict.fromkeys([*setup.objective.metric_names, *by_label]))
        functions = (Paired(user_code.load(each), setup.target_view) for each in references)
        self._own = dict(zip(options.own_metrics, functions, strict=True))
        self._names = [*built_in, *self._own]
        if len(set(self._names)) < len(built_in) + len(references):
            raise InputError(
                f"evaluation.metrics: each function needs a name of its own, other than {', '.join(built_in)}. "
                "Rename one."
            )
        if by_label and not setup.spec.kind.has_labels:
            raise InputError(f"evaluation.metrics: auc and macro_f1 need labels, and this task is {setup.spec.task}.")
        if options.main and options.main not in self._names:
            raise InputError(
                f"evaluation.main is {options.main}, but this run scores only {', '.join(self._names)}. "
                "Name one of those, or add it to evaluation.metrics."
            )

    def names(self, split: str) -> list[str]:
        """The metrics of a split, without its name."""
        return ["accuracy"] if split == BACKDOOR else self._names

    def needs_outputs(self, split: str, y: Array) -> bool:
        """Whether the workers must send the outputs for all these targets, and not only sums."""
        if split == BACKDOOR:
            return False
        if self._own or not set(self._names).isdisjoint(METRICS_BY_LABEL):
            return True
        return needs_outputs_for_loss(self._setup, y)

    def metrics(self, split: str, scores: Scores, y: Array) -> dict[str, float]:
        """Every metric over these rows, by names such as `test_accuracy`."""
        with isolated(self._setup.device):
            return {f"{split}_{name}": self._metric(name, scores, y) for name in self.names(split)}

    def by_client(self, name: str, each_client: Sequence[tuple[Scores, Array] | None]) -> Array:
        """One metric over each client's rows. It is NaN where a client has none, or where it is undefined."""
        values = np.full(len(each_client), np.nan)
        with isolated(self._setup.device):
            for client, scored in enumerate(each_client):
                if scored:
                    values[client] = self._metric_if_defined(name, *scored)
        return values

    def _metric_if_defined(self, name: str, scores: Scores, y: Array) -> float:
        try:
            return self._metric(name, scores, y)
        except (ValueError, RuntimeError, ArithmeticError, LookupError):
            # It has worked on all clients' rows together, and one client may have, say, a single class.
            return math.nan

    def _metric(self, name: str, scores: Scores, y: Array) -> float:
        if not scores.is_finite:
            return math.nan
        if name in self._own:
            return self._own_metric(name, scores, y)
        objective = self._setup.objective
        weight = max(scores.weight, 1)
        match name:
            case "loss":
                return scores.loss(self._setup, y)
            case "perplexity":
                return float(np.exp(scores.surprise / weight))
            case "rmse":
                return math.sqrt(scores.score_sum / weight)
            case "auc":
                return objective.auc(scores.kept_outputs, y, scores.threshold)
            case "macro_f1":
                return objective.macro_f1(scores.kept_outputs, y, scores.threshold)
        return scores.score_sum / weight

    def _own_metric(self, name: str, scores: Scores, y: Array) -> float:
        seed_globals(stream(self._seed, f"metric: {name}"), self._setup.device)
        value = self._own[name](scores.kept_outputs.clone(), self._setup.targets(y, in_own_units=True).cpu())
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"evaluation.metrics: {name} must return one number, not {value!r:.60}.") from None


def worst_decile(values: Array, lower_is_better: bool) -> float:
    """The mean of the worst tenth of some clients' values, rounded up to whole clients."""
    worst_first = -np.sort(-values) if lower_is_better else np.sort(values)
    return float(worst_first[: math.ceil(len(values) / 10)].mean())
