"""The primitives of masking: X25519, HKDF and AES from `cryptography`, and fixed point, in which masks cancel."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedloom.core.numeric import Array

KEY_BYTES = 32
TAG_BYTES = 16
_BLOCK_BYTES = 16
# A mask is made a piece at a time, so that it is added while it is still in the processor's cache.
_ZEROS = memoryview(bytes(2**16))


class KeyPair:
    """An X25519 private key and its public key."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._private = X25519PrivateKey.from_private_bytes(secret)
        self.public = self._private.public_key().public_bytes_raw()

    def agree(self, public: bytes) -> bytes:
        """The key shared with the owner of `public`, who derives the same one from this pair's public key."""
        shared = self._private.exchange(X25519PublicKey.from_public_bytes(public))
        return HKDF(SHA256(), KEY_BYTES, salt=None, info=b"fedloom secure sum").derive(shared)


def add_mask(vector: Array, key: bytes, sign: int = 1) -> None:
    """Add or subtract the key's AES stream, in place. The counter can start at 0, since a key masks only once."""
    cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(_BLOCK_BYTES))).encryptor()
    piece = bytearray(len(_ZEROS) + _BLOCK_BYTES)
    mask = np.frombuffer(piece, "<u8", len(_ZEROS) // 8)
    operation = np.add if sign > 0 else np.subtract
    for start in range(0, len(vector), len(mask)):
        part = vector[start : start + len(mask)]
        cipher.update_into(_ZEROS[: part.nbytes], piece)
        operation(part, mask[: len(part)], out=part)


def encrypt(key: bytes, sender: int, message: bytes) -> bytes:
    """Encrypt with AES-GCM. Each of a key's two owners sends one message under it, so the sender is a sound nonce."""
    return AESGCM(key).encrypt(sender.to_bytes(12), message, None)


def decrypt(key: bytes, sender: int, ciphertext: bytes) -> bytes:
    return AESGCM(key).decrypt(sender.to_bytes(12), ciphertext, None)


BYTES_PER_VALUE = 8


@dataclass(frozen=True)
class FixedPoint:
    """An encoding of real numbers as integers modulo 2^64."""

    scale: float

    @classmethod
    def for_range(cls, max_value: float, total_weight: float) -> Self:
        """The finest encoding in which no weighted sum of values within ± max_value passes 2^62."""
        _, exponent = math.frexp(max_value * total_weight)
        return cls(2.0 ** min(62 - exponent, 512))

    def encode(self, values: Array, weight: float = 1.0) -> Array:
        """Encode weight × values. It rounds towards zero, so that a clipped update stays within its radius."""
        return np.multiply(values, weight * self.scale, dtype=np.float64).astype(np.int64).view(np.uint64)

    def decode(self, total: Array) -> Array:
        return total.view(np.int64) / self.scale


def clamp(values: Array, max_value: float) -> int:
    """Clip the values to ± max_value, in place, and return how many lay beyond it."""
    beyond = int(np.count_nonzero(np.abs(values) > max_value))
    if beyond:
        np.clip(values, -max_value, max_value, out=values)
    return beyond
