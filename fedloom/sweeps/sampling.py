"""Choosing the values of new trials: spread evenly at first, and then by Optuna's model of the earlier trials."""

from collections.abc import Iterator, Mapping
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from scipy.stats import qmc

from fedloom.core.randomness import stream
from fedloom.options.tuning import Range, Values

_FEWEST_TO_MODEL = 6
"""With fewer earlier trials than this, a model of them is no better than chance."""
_MODELLED_PROPOSALS = 30
"""Among few choices the model keeps proposing those that were tried, so after this many the rest are spread evenly."""


def proposals(ranges: Mapping[str, Range], ranking: list[Values], seed: int, wave: int) -> Iterator[Values]:
    """Values to try next, without end, given those of the earlier trials from the best to the worst.

    They follow from the arguments alone.
    """
    draws = stream(seed, "tuning", wave)
    if len(ranking) >= _FEWEST_TO_MODEL:
        yield from _modelled(ranges, ranking, int(draws.integers(2**32)))
    # A few independent draws leave wide gaps. Eight of Sobol's put one in each eighth of every range.
    sobol = qmc.Sobol(len(ranges), rng=draws)
    while True:
        positions = sobol.random()[0].tolist()
        yield {option: range_.at(each) for (option, range_), each in zip(ranges.items(), positions, strict=True)}


def _modelled(ranges: Mapping[str, Range], ranking: list[Values], seed: int) -> Iterator[Values]:
    """Values that TPE proposes. It needs only an order, so a trial's rank stands for its score."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space = {option: _distribution(range_) for option, range_ in ranges.items()}
    # The liar keeps the trials of one wave apart.
    sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=seed, constant_liar=True)
    study = optuna.create_study(sampler=sampler, direction="minimize")
    for rank, values in enumerate(ranking):
        params = {option: _param(ranges[option], value) for option, value in values.items()}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=space, value=rank))
    for _ in range(_MODELLED_PROPOSALS):
        yield {option: _value(ranges[option], param) for option, param in study.ask(space).params.items()}


def _distribution(range_: Range) -> BaseDistribution:
    if range_.kind == "choice":
        return CategoricalDistribution(range(len(range_.values)))  # By index, since a choice may be a whole section.
    low, high = range_.values
    if range_.kind == "integer":
        return IntDistribution(low, high)
    return FloatDistribution(low, high, log=range_.kind == "log_uniform")


def _param(range_: Range, value: Any) -> Any:
    """An option's value as Optuna's parameter."""
    return range_.values.index(value) if range_.kind == "choice" else value


def _value(range_: Range, param: Any) -> Any:
    """Optuna's parameter as the option's value."""
    if range_.kind == "choice":
        return range_.values[param]
    return param if range_.kind == "integer" else range_.rounded(param)
