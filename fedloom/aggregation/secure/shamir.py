"""Secret sharing, from Shamir 1979: any `threshold` shares reconstruct a key, and fewer tell nothing about it."""

import functools
import math
from collections.abc import Mapping

import numpy as np

SECRET_BYTES = 32
SHARE_BYTES = 33
_PRIME = 2**256 + 297


class SharedSecret:
    """A random polynomial whose value at 0 is the secret. The share of holder h = 0, 1, … is its value at h + 1."""

    def __init__(self, secret: bytes, threshold: int, generator: np.random.Generator) -> None:
        # Twice the prime's length, so that the remainder is as good as uniform.
        drawn = generator.bytes(64 * threshold)
        random = [int.from_bytes(drawn[start : start + 64]) % _PRIME for start in range(64, len(drawn), 64)]
        self._coefficients = [*random, int.from_bytes(secret)]

    def share(self, holder: int) -> bytes:
        value = 0
        for coefficient in self._coefficients:
            value = value * (holder + 1) + coefficient
        return (value % _PRIME).to_bytes(SHARE_BYTES)


def reconstruct(shares: Mapping[int, bytes]) -> bytes:
    """The secret, from enough of its shares by holder."""
    terms = zip(_lagrange(tuple(shares)), map(int.from_bytes, shares.values()), strict=True)
    secret = sum(weight * share for weight, share in terms) % _PRIME
    return secret.to_bytes(SHARE_BYTES)[-SECRET_BYTES:]


@functools.lru_cache(maxsize=16)
def _lagrange(holders: tuple[int, ...]) -> list[int]:
    """The Lagrange coefficients: the weight of each holder's share in the polynomial's value at 0."""
    coefficients = []
    for holder in holders:
        others = [other for other in holders if other != holder]
        numerator = math.prod(other + 1 for other in others)
        denominator = math.prod(other - holder for other in others)
        coefficients.append(numerator * pow(denominator, -1, _PRIME) % _PRIME)
    return coefficients
