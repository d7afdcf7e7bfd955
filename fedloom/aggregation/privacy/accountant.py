"""The privacy accountant: an upper bound on the ε of repeated Gaussian mechanisms, and the noise for a target ε.

Without sampling, the exact ε has a closed form. With Poisson sampling it comes from the privacy loss distribution.
Either way it depends only on the arguments, so a resumed run logs the same values.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

# Below this δ, the probabilities that matter would underflow, so sampling gets no credit.
_LEAST_DELTA = 1e-100


class Exposure(NamedTuple):
    """One client's or example's part in `steps` noisy sums, each of which it joins with probability `rate`."""

    rate: float
    steps: int


def epsilon(exposures: Iterable[Exposure], multiplier: float, delta: float, at_least: float = 0.0) -> float:
    """The largest ε of these exposures, or `at_least` if that is larger."""
    from fedloom.aggregation.privacy.loss_distribution import SampledGaussian  # SciPy is slow to import.

    sampled = []
    for rate, steps in _undominated(exposures):
        if rate == 1 or delta < _LEAST_DELTA:
            at_least = max(at_least, _rounded_up(_gaussian(math.sqrt(steps) / multiplier, delta)))
        else:
            mechanisms = (SampledGaussian(rate, multiplier, delta, adding) for adding in (False, True))
            sampled += [(each.renyi_epsilon(steps), each, steps) for each in mechanisms]
    # The tight bound is worked out only where the quick one leaves room for a new largest ε.
    for quick_bound, mechanism, steps in sorted(sampled, reverse=True):
        if quick_bound > at_least:
            at_least = max(at_least, _rounded_up(min(quick_bound, mechanism.epsilon(steps))))
    return at_least


def least_multiplier(exposures: Iterable[Exposure], target: float, delta: float) -> float:
    """The least noise multiplier, within 0.1%, that holds every exposure to the target."""
    multiplier = 0.0
    # By the central limit ε grows with rate × √steps, so the first is mostly the only one to need a search.
    for exposure in sorted(_undominated(exposures), key=lambda each: -(each.rate**2) * each.steps):
        if not multiplier or epsilon([exposure], multiplier, delta, target) > target:
            multiplier = max(multiplier, _search(exposure, target, delta))
    return multiplier


def _search(exposure: Exposure, target: float, delta: float) -> float:
    """The least noise multiplier that holds one exposure to the target, by bisection."""
    low = 0.0
    high = 1.0
    while epsilon([exposure], high, delta, target) > target:
        low = high
        high *= 2
    while high - low > 1e-3 * high:
        middle = (low + high) / 2
        if epsilon([exposure], middle, delta, target) > target:
            low = middle
        else:
            high = middle
    return high


def _undominated(exposures: Iterable[Exposure]) -> list[Exposure]:
    """The exposures, less any for which another has as high a rate and as many steps."""
    kept: list[Exposure] = []
    for exposure in sorted(exposures, reverse=True):
        most_steps = kept[-1].steps if kept else 0
        if exposure.steps > most_steps:
            kept.append(exposure)
    return kept


def _rounded_up(value: float) -> float:
    """Round up to six decimals, which also hides last bits that differ between processors."""
    return math.ceil(value * 1e6) / 1e6


@functools.lru_cache(maxsize=1024)
def _gaussian(mu: float, delta: float) -> float:
    """The exact ε without sampling. It solves δ = Φ(μ/2 − ε/μ) − exp(ε) Φ(−μ/2 − ε/μ) (Balle and Wang 2018)."""
    from scipy.optimize import brentq
    from scipy.special import erfcx, ndtr, ndtri

    def excess(x: float) -> float:
        # With x = ε/μ − μ/2 the second term is written so that nothing in it overflows.
        return float(ndtr(-x) - math.exp(-x * x / 2) * erfcx((x + mu) / math.sqrt(2)) / 2 - delta)

    least = max(-mu / 2, -40)
    if excess(least) <= 0:
        return 0.0
    root = float(brentq(excess, least, 1 - ndtri(delta)))
    return mu * (root + mu / 2)
