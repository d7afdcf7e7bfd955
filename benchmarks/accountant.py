"""Our ε against that of dp-accounting's PLD accountant, over a grid of rates, noise multipliers, steps and δ.

dp-accounting needs an older attrs than fedloom's other dependencies, so give it an environment of its own:

    uv run --no-project --with dp-accounting python -m benchmarks.accountant
"""

import itertools
import json
import math

from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

from fedloom.aggregation.privacy.accountant import Exposure, epsilon

RATES = (1e-4, 1e-3, 1e-2, 0.1, 0.5, 0.9)
MULTIPLIERS = (0.5, 0.7, 1, 1.5, 3, 10)
STEPS = (1, 3, 10, 100, 1000, 10_000, 100_000)
DELTAS = (1e-3, 1e-5, 1e-7, 1e-9)


def _ratio(ours: float, theirs: float) -> float:
    if theirs:
        return ours / theirs
    return math.inf if ours else 1.0


if __name__ == "__main__":
    ratios = []
    for rate, multiplier in itertools.product(RATES, MULTIPLIERS):
        one_step = from_gaussian_mechanism(multiplier, sampling_prob=rate)
        # Beyond this variance of the loss, ε is in the hundreds and dp-accounting's grid outgrows memory.
        for steps in (each for each in STEPS if rate**2 * each * math.expm1(multiplier**-2) <= 400):
            composed = one_step.self_compose(steps)
            for delta in DELTAS:
                ours = epsilon([Exposure(rate, steps)], multiplier, delta)
                theirs = composed.get_epsilon_for_delta(delta)
                ratios.append(_ratio(ours, theirs))
    print(json.dumps({"cases": len(ratios), "largest_ratio": max(ratios)}))
