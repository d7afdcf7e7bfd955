"""The ε of repeated Poisson-sampled Gaussian mechanisms, from their privacy loss distribution (PLD).

At rate q and noise z, one step's output is N(0, z²) without a record, and (1 − q) N(0, z²) + q N(1, z²) with it. Its
privacy loss is the log of the ratio of those densities. If L is the sum over all steps, δ(ε) = E[(1 − exp(ε − L))₊].

We put one step's loss on a grid, and sum the steps with a Fourier transform (Koskela et al. 2020). Each approximation
on the way can only raise δ, so every ε here is an upper bound.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from fedloom.core.numeric import Array

# This share of δ pays for the outputs that lie beyond the grid, and as much again for rounding in the probabilities.
_SLACK = 1e-4
# The grid is refined until doubling its size lowers ε by less than this share, or by less than 0.00001.
_TOLERANCE = 0.005
_GRID_SIZES = [2**power for power in range(10, 20)]
_NEGLIGIBLE = 1e-25
_ORDERS = np.geomspace(1e-7, 1e7, 100)
_ORDER_TERMS = np.log1p(_ORDERS) / _ORDERS + np.log1p(1 / _ORDERS)


class SampledGaussian(NamedTuple):
    """A mechanism, the δ at which its ε is wanted, and one of the two ways in which neighbouring data sets differ."""

    rate: float
    multiplier: float
    delta: float
    adding: bool
    """Whether the neighbouring data set has one more record, or one fewer. The guarantee is the larger ε."""

    def renyi_epsilon(self, steps: int) -> float:
        """A quick but looser bound on ε, from the moments of the loss."""
        return float(_renyi_epsilons(self, steps).min())

    def epsilon(self, steps: int) -> float:
        """A tight bound on ε. One grid serves all step counts up to a power of two, so a run builds few of them."""
        # The next grid may happen to be tighter than the last, and a run's ε should never fall.
        return max(_grid_epsilon(self, steps), _grid_epsilon(self, _horizon(steps) // 2))


def _horizon(steps: int) -> int:
    """The steps, rounded up to a power of two."""
    return 1 << (steps - 1).bit_length()


def _likely_losses(mechanism: SampledGaussian, horizon: int) -> Array:
    """Rising values of one step's loss. The chance that any of `horizon` steps lies beyond them is `_SLACK` × δ."""
    rate, noise, delta, adding = mechanism
    tail = -special.ndtri(_SLACK * delta / horizon / 2) * noise
    outputs = np.linspace(-tail, 1 + tail, 256)
    losses = np.logaddexp(math.log1p(-rate), math.log(rate) + (outputs - 0.5) / noise**2)
    losses[0] -= 1e-9 * abs(losses[0])  # The loss flattens out here, so rounding it up could cut off many outputs.
    return np.unique(-losses if adding else losses)


def _log_probabilities(mechanism: SampledGaussian, losses: Array) -> Array:
    """The log probabilities of one step's loss on these values, by "connecting the dots" (Doroshenko et al. 2022).

    The probability between two neighbouring values is split between them so that its total under both data sets stays
    the same. The true mechanism is a post-processing of the result, and so is at least as private.
    """
    rate, noise, _, adding = mechanism
    removal_losses = -losses[::-1] if adding else losses
    with np.errstate(all="ignore"):
        # The output that has each loss, written so that nothing overflows.
        log_share = np.log(np.maximum(-np.expm1(math.log1p(-rate) - removal_losses), 0))
        outputs = 0.5 + noise**2 * (removal_losses + log_share - math.log(rate))
        absent = _normal_between(outputs / noise)
        present = (1 - rate) * absent + rate * _normal_between((outputs - 1) / noise)
        own = absent[::-1] if adding else present
        other = present[::-1] if adding else absent
        share_up = np.expm1(losses[:-1] + np.log(other / own)) / np.expm1(-np.diff(losses))
        # Where the other probability underflows, all of this one goes up, which is safe.
        up = own * np.where(other > 1e-290, share_up.clip(0, 1), 1)
        return np.asarray(np.log(np.append(own - up, 0) + np.append(0, up)))


def _normal_between(edges: Array) -> Array:
    """The standard normal's probability between each two edges, taken from the nearer tail to keep its precision."""
    between = np.where(edges[:-1] > 0, -np.diff(special.ndtr(-edges)), np.diff(special.ndtr(edges)))
    return np.asarray(between.clip(0))


@functools.lru_cache(maxsize=4096)
def _log_moments(mechanism: SampledGaussian, horizon: int) -> Array:
    """The log of E[exp(λ × one step's loss)], for each order λ."""
    losses = _likely_losses(mechanism, horizon)
    return np.asarray(special.logsumexp(_log_probabilities(mechanism, losses) + _ORDERS[:, None] * losses, axis=1))


def _renyi_epsilons(mechanism: SampledGaussian, steps: int) -> Array:
    """The bound on ε from each order's moment (Canonne et al. 2020)."""
    log_delta = math.log(mechanism.delta * (1 - 2 * _SLACK))
    moments = steps * _log_moments(mechanism, _horizon(steps))
    return np.asarray((moments - log_delta) / _ORDERS - _ORDER_TERMS)


class _Grid:
    """One step's loss on evenly spaced values, as a spectrum whose powers give δ(ε) after any number of steps.

    Probabilities are first multiplied by exp(tilt × loss). That lifts the far tail, which decides δ, clear of the
    transform's rounding errors. The transform wraps around, but that only adds positive terms to each δ.
    """

    def __init__(self, mechanism: SampledGaussian, horizon: int, size: int) -> None:
        self._mechanism = mechanism
        self._size = size
        lowest, *_, highest = _likely_losses(mechanism, horizon)
        # At half the best order, what wraps around from either side is about exp(−tilt × width), far below δ.
        self._tilt = _ORDERS[_renyi_epsilons(mechanism, horizon).argmin()] / 2
        width = max(-math.log(_SLACK * mechanism.delta) / self._tilt, 1.01 * (highest - lowest))
        spacing = width / size
        self._spacing = spacing

        indices = np.arange(math.floor(lowest / spacing), math.ceil(highest / spacing) + 1)
        tilted = _log_probabilities(mechanism, indices * spacing) + self._tilt * spacing * indices
        self._log_total = special.logsumexp(tilted)
        probabilities = np.bincount(indices % size, np.exp(tilted - self._log_total), size)
        # In extended precision, since taking a power multiplies the spectrum's rounding errors by the number of steps.
        spectrum = np.fft.rfft(probabilities.astype(np.longdouble))
        # After many steps most frequencies have died out, and leaving them out saves most of the time.
        alive = np.flatnonzero(np.abs(spectrum.astype(complex)) > _NEGLIGIBLE ** (1 / (horizon // 2 + 1)))[-1] + 1
        self._spectrum = spectrum[:alive]
        # The spectrum of (1 − exp(−x))₊ under the same tilt: the difference of two geometric series. It is
        # taken from its first value above 0, one index on, since the tilt of that one step could underflow.
        s = self._tilt * spacing - 2j * np.pi * np.arange(alive) / size
        self._hinge = -math.expm1(-spacing) / (np.expm1(-s) * np.expm1(-s - spacing))

    def epsilon(self, steps: int) -> float:
        """The least ε at which the bound on δ holds, or infinity if this grid is too coarse to find one."""
        all_but_one = (self._spectrum ** (steps - 1)).astype(complex) * self._hinge
        tilted = np.fft.irfft(all_but_one * self._spectrum.astype(complex), self._size)
        # A generous bound on the rounding in both transforms and the power, and on the frequencies that were left out.
        rounding = 200 * float(steps * np.finfo(np.longdouble).eps + np.finfo(float).eps)
        error = rounding * np.abs(all_but_one).sum() / self._size + _NEGLIGIBLE * abs(self._hinge[0])

        # One period of the transform, placed around the quick bound.
        end = math.ceil(max(self._mechanism.renyi_epsilon(steps), 0) / self._spacing) + self._size // 4
        indices = np.arange(max(end - self._size, 0), end)
        log_deltas = np.log(tilted[(indices + 1) % self._size].clip(0) + error)
        log_deltas += steps * self._log_total - self._tilt * self._spacing * (indices + 1)
        excess = log_deltas - math.log(self._mechanism.delta * (1 - 2 * _SLACK))
        first = int(np.argmax(excess <= 0))
        if excess[first] > 0:
            return math.inf
        if first == 0:
            return float(indices[0] * self._spacing)
        # Between two grid values, δ is linear in exp(ε).
        above, below = np.expm1(excess[first - 1 : first + 1].clip(max=700))
        share = below / (below - above)
        return float(indices[first] * self._spacing + math.log1p(share * math.expm1(-self._spacing)))


@functools.lru_cache(maxsize=32)
def _refined_grid(mechanism: SampledGaussian, horizon: int) -> _Grid:
    """A grid that is fine enough for the fewest and the most steps that it serves."""
    coarser = [math.inf, math.inf]
    for size in _GRID_SIZES:
        grid = _Grid(mechanism, horizon, size)
        finer = [grid.epsilon(horizon // 2 + 1), grid.epsilon(horizon)]
        if all(old - new <= _TOLERANCE * new + 1e-5 < math.inf for old, new in zip(coarser, finer, strict=True)):
            break
        coarser = finer
    return grid


@functools.lru_cache(maxsize=1024)
def _grid_epsilon(mechanism: SampledGaussian, steps: int) -> float:
    return _refined_grid(mechanism, _horizon(steps)).epsilon(steps) if steps else 0.0
