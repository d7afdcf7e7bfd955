"""The protocol of Bonawitz et al. 2017, "Practical Secure Aggregation", against an honest-but-curious server.

1. Each client publishes two public keys: one for masks, and one for a private channel to each neighbour.
2. Over those channels it sends secret shares of its mask key and of the seed of its self mask.
3. It uploads its update, plus its self mask, plus or minus a pairwise mask that it agreed with each neighbour.
4. For each client the survivors reveal shares of one secret, never both: the seed if its upload came, and else
   the mask key. With those the server removes every mask that did not cancel.

A client's neighbours are all the others, or as in Bell et al. 2020 the nearest on a shuffled ring.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from fedloom.aggregation.aggregators import NothingToReport
from fedloom.aggregation.secure.primitives import KEY_BYTES, TAG_BYTES, KeyPair, add_mask, decrypt, encrypt
from fedloom.aggregation.secure.shamir import SHARE_BYTES, SharedSecret, reconstruct
from fedloom.core.caching import cached_property
from fedloom.core.numeric import Array
from fedloom.core.randomness import stream

_ID_BYTES = 4


@dataclass(frozen=True)
class RoundSetup:
    """The public parameters of one round, and the seed from which the simulation draws the clients' secrets."""

    ring: tuple[int, ...]
    degree: int
    threshold: int
    seed: int
    round: int

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {client: position for position, client in enumerate(self.ring)}

    def neighbours(self, client: int) -> list[int]:
        if self.degree >= len(self.ring) - 1:
            return [other for other in self.ring if other != client]
        side = self.degree // 2
        position = self._positions[client]
        return [self.ring[(position + step) % len(self.ring)] for step in range(-side, side + 1) if step]

    def is_disconnected(self, survivors: Collection[int]) -> bool:
        """Whether the survivors form groups with no mask between them, so that the server could see each one's sum."""
        positions = sorted(self._positions[client] for client in survivors)
        gaps = (b - a for a, b in zip(positions, [*positions[1:], positions[0] + len(self.ring)], strict=True))
        return self.degree < len(self.ring) - 1 and sum(gap > self.degree // 2 for gap in gaps) > 1


def message_bytes(degree: int) -> tuple[int, int]:
    """The bytes that a client with `degree` neighbours receives and sends, besides the model and its update."""
    keys = 2 * KEY_BYTES
    shares = _ID_BYTES + 2 * SHARE_BYTES + TAG_BYTES
    down = degree * (_ID_BYTES + keys + shares) + degree * _ID_BYTES
    up = keys + degree * shares + (degree + 1) * (_ID_BYTES + SHARE_BYTES)
    return down, up


class Participant:
    """One client's secrets, and its side of the protocol. Of the other clients it sees only what they publish."""

    def __init__(self, client: int, protocol: "MaskingProtocol") -> None:
        setup = protocol.setup
        self.client = client
        self._protocol = protocol
        random = stream(setup.seed, "secure sum", setup.round, client)
        self._mask_keys = KeyPair(random.bytes(KEY_BYTES))
        self._channel_keys = KeyPair(random.bytes(KEY_BYTES))
        self._seed = random.bytes(KEY_BYTES)
        self._secrets = [SharedSecret(each, setup.threshold, random) for each in (self._seed, self._mask_keys.secret)]
        self.mask_public = self._mask_keys.public
        self.channel_public = self._channel_keys.public

    def mask(self, encoded: Array) -> None:
        """Add the self mask and the pairwise masks to an encoded update, in place."""
        add_mask(encoded, self._seed)
        for other in map(self._protocol.participant, self._protocol.setup.neighbours(self.client)):
            key = self._protocol.shared_key(self._mask_keys, other.mask_public)
            add_mask(encoded, key, _sign(self.client, other.client))

    def shares_for(self, holder: "Participant") -> bytes:
        """The holder's shares of this client's two secrets, encrypted, since they travel by way of the server."""
        shares = b"".join(secret.share(holder.client) for secret in self._secrets)
        return encrypt(self._protocol.shared_key(self._channel_keys, holder.channel_public), self.client, shares)

    def reveal(self, owner: "Participant", owner_survived: bool) -> bytes:
        """This client's share of the owner's seed if the owner survived, and else of the owner's mask key."""
        key = self._protocol.shared_key(self._channel_keys, owner.channel_public)
        shares = decrypt(key, owner.client, owner.shares_for(self))
        return shares[:SHARE_BYTES] if owner_survived else shares[SHARE_BYTES:]


class MaskingProtocol:
    """One round's clients and server, simulated in one process. A key or a share is made only when it is needed."""

    def __init__(self, setup: RoundSetup) -> None:
        self.setup = setup
        self.participant = functools.cache(lambda client: Participant(client, self))
        self._shared_keys: dict[frozenset[bytes], bytes] = {}

    def shared_key(self, own: KeyPair, public: bytes) -> bytes:
        """The key that two clients agree on. Both get the same one, so it is computed once."""
        pair = frozenset((own.public, public))
        if pair not in self._shared_keys:
            self._shared_keys[pair] = own.agree(public)
        return self._shared_keys[pair]

    def unmask(self, total: Array, survivors: frozenset[int]) -> None:
        """Turn the sum of the survivors' masked uploads into that of their updates, in place, as the server does."""
        # A threshold of one asks for a sum whoever is left.
        if survivors and self.setup.threshold > 1 and self.setup.is_disconnected(survivors):
            raise NothingToReport("the survivors' masks no longer tie them together")
        for client in self.setup.ring:
            neighbours = [other for other in self.setup.neighbours(client) if other in survivors]
            if client in survivors:
                add_mask(total, self._reconstruct(client, sorted([client, *neighbours]), survived=True), -1)
            elif neighbours:
                keys = KeyPair(self._reconstruct(client, sorted(neighbours), survived=False))
                for other in neighbours:
                    add_mask(total, keys.agree(self.participant(other).mask_public), _sign(client, other))

    def _reconstruct(self, client: int, holders: list[int], survived: bool) -> bytes:
        threshold = self.setup.threshold
        owner = self.participant(client)
        if len(holders) < threshold:
            raise NothingToReport(f"{len(holders)} clients hold a share of client {client}'s secret, not {threshold}")
        return reconstruct({each: self.participant(each).reveal(owner, survived) for each in holders[:threshold]})


protocol_for = functools.lru_cache(maxsize=2)(MaskingProtocol)
"""A round's protocol, cached so that all of a worker's cohorts use the same keys without computing them again."""


def _sign(client: int, other: int) -> int:
    return 1 if client < other else -1
