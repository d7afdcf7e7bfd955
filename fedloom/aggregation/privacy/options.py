"""Differential privacy: of a client against the server, of a client in the model, or of one example."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedloom.aggregation.bounds import QuantileTracking
from fedloom.core.options import Choice, Conflict, Options, Unused

Delta = Annotated[float, Field(gt=0, lt=1, description="The δ at which ε is reported.")]

_CLIPS_ALREADY = "privacy.clipping_radius already clips the update"
_LEARNT_BEFORE_NOISE = "the threshold is learnt from updates that have no noise yet"
_NO_EPSILON = Unused((".delta",), "without both clipping and noise there is no ε to report")


class NoPrivacy(Options):
    """No differential privacy."""

    type: Literal["none"] = "none"

    @property
    def has_epsilon(self) -> bool:
        return False


class LocalPrivacy(Options):
    """Each client clips and noises its own update, as in DISCO. Either works alone; only both give an ε."""

    type: Literal["local"] = "local"
    clipping_radius: float | None = Field(None, gt=0, description="The largest L2 norm of an update.")
    noise_scale: float | None = Field(None, ge=0, description="The standard deviation of the noise on each value.")
    delta: Delta = 1e-5

    conflicts = (
        Conflict("clipping_radius", ("update.clipping",), _CLIPS_ALREADY),
        Conflict("noise_scale", ("adaptive bound",), _LEARNT_BEFORE_NOISE),
    )

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if self.clipping_radius is None and self.noise_scale is None:
            raise ValueError("give clipping_radius, noise_scale or both")
        return self

    @property
    def has_epsilon(self) -> bool:
        return bool(self.clipping_radius and self.noise_scale)

    def unused(self) -> Iterator[Unused]:
        if not self.has_epsilon:
            yield _NO_EPSILON


class NoisySum(Options):
    """The options that central and example-level privacy share: each adds noise to a sum of clipped terms."""

    clipping_radius: float = Field(1.0, gt=0, description="R: the largest L2 norm of one term of the sum.")
    noise_multiplier: float | None = Field(None, ge=0, description="z: the noise's standard deviation is zR.")
    target_epsilon: float | None = Field(
        None, gt=0, description="Instead of z: take the least noise that spends at most this in stop.rounds."
    )
    delta: Delta = 1e-5

    @model_validator(mode="after")
    def _one_amount_of_noise(self) -> Self:
        if (self.noise_multiplier is None) == (self.target_epsilon is None):
            raise ValueError("give exactly one of noise_multiplier and target_epsilon")
        return self

    @property
    def has_epsilon(self) -> bool:
        return self.noise_multiplier != 0

    def unused(self) -> Iterator[Unused]:
        if not self.has_epsilon:
            yield _NO_EPSILON


class ExamplePrivacy(NoisySum):
    """DP-SGD inside each client, with Poisson batches (Abadi et al. 2016). It protects one example."""

    type: Literal["example"] = "example"


class PrivateQuantileTracking(QuantileTracking):
    """The radius starts at clipping_radius, and tracks a noisy count of the updates within it (Andrew et al. 2021)."""

    count_noise: float | None = Field(
        None,
        gt=0,
        description="The deviation of the count's noise, above z / 2. Default: a twentieth of a round's clients, "
        "and at least z.",
    )


class CentralPrivacy(NoisySum):
    """Poisson-sampled clients, and noise on the sum of their clipped updates (McMahan et al. 2018)."""

    type: Literal["central"] = "central"
    adaptive_clipping: PrivateQuantileTracking | None = Field(
        None, title="Adaptive clipping", description="Let the radius adapt; {} takes the defaults."
    )

    conflicts = (
        Conflict(
            "type",
            ("strategy.type",),
            "its ε holds for a step by the mean of Poisson-sampled clients, and for no other rule",
            unless="steps by the mean",
        ),
        Conflict(
            "type", ("robust aggregation",), "the noise hides one client's part in a sum, and a robust rule is none"
        ),
        Conflict("type", ("update.compression",), "decoding can lengthen an update beyond the clipping radius"),
        Conflict(
            "type",
            ("strategy.min_participants", "strategy.over_selection", "aggregation.threshold"),
            "one client's turning up would decide whether others count",
        ),
        Conflict("type", ("strategy.deadline_ms",), "a round waits for every client that was drawn"),
        Conflict(
            "type",
            ("aggregation.weighting: examples", "strategy.average_over: all"),
            "the noise is sized for clients that count alike, over the expected turnout",
        ),
        Conflict("type", ("update.clipping",), _CLIPS_ALREADY),
        Conflict("type", ("adaptive bound",), _LEARNT_BEFORE_NOISE),
    )


AnyPrivacy = Annotated[NoPrivacy | LocalPrivacy | ExamplePrivacy | CentralPrivacy, Choice("none")]
