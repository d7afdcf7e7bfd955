"""Settings × seeds: the runs of a sweep, and what makes two of them the same run."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass

from fedloom.core import user_code
from fedloom.core.stable_dump import stable_dump
from fedloom.options.experiment import Experiment
from fedloom.options.named_files import named_files
from fedloom.sweeps.plan import Setting

# Stored cells have this in their identities. A change to a result is a row in corrections.py.
_FIRST_RELEASE = "0.1.0"


@dataclass(frozen=True)
class Cell:
    """One setting with one seed."""

    setting: Setting
    seed: int

    @property
    def name(self) -> str:
        return f"{self.setting.name} seed={self.seed}"

    @property
    def experiment(self) -> Experiment:
        return self.setting.experiment.model_copy(update={"seed": self.seed})


def cells_of(settings: list[Setting], seeds: Iterable[int]) -> list[Cell]:
    """The cells, seed by seed, so that a sweep that is cut short still compares every setting."""
    return [Cell(setting, seed) for seed in seeds for setting in settings]


def identity(experiment: Experiment, data_digest: str) -> str:
    """A hash of all that is known to decide a run's result before it runs. It is the same in every fedloom."""
    options = stable_dump(experiment)
    code = [user_code.fingerprint(reference) for reference in experiment.references()]
    described = [_FIRST_RELEASE, options, data_digest, code, list(named_files(experiment).values())]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
