"""The attacks. Attackers train as other clients do, and what they then make up passes through the same stages."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from fedloom.aggregation.robust import squared_distances
from fedloom.aggregation.stage import CountingStage, RunPlan, State, Turnout
from fedloom.core.errors import InputError
from fedloom.core.messages import ClientResult, ClientTask
from fedloom.core.numeric import Array, ceil_of, floor_of
from fedloom.core.options import Choice, Conflict, Options, Unused
from fedloom.core.randomness import stream
from fedloom.data.normalization import channel_axis
from fedloom.data.ragged import IGNORED, is_ragged, ragged
from fedloom.data.shards import Spec, Split

log = logging.getLogger(__name__)

Trained = Sequence[tuple[ClientTask, ClientResult]]

# The client that `mimic` repeats, by its name in measurements, in thresholds and in the state.
_MIMICKED = "mimicked_client"
_ROWS_TO_TRY = 256
# A share of the range of an image's values.
_FAINT = 0.02
_LEAKS_HONEST_UPDATES = (
    ("privacy: central", "privacy.noise_scale"),
    "attackers would pass on honest updates that have no noise yet, so no ε would hold",
)


class NoAttack(Options):
    """Every client is honest."""

    type: Literal["none"] = "none"


class AttackOptions(Options):
    """The base class of the attacks. Its options say who attacks, and a subclass says how."""

    fraction: float = Field(0.2, ge=0, le=1, description="The share of all clients that attack, drawn by the seed.")
    clients: list[NonNegativeInt] | None = Field(
        None, min_length=1, description="Instead of a fraction: the clients that attack, counted from 0."
    )

    conflicts: ClassVar[tuple[Conflict, ...]] = (Conflict("clients", ("attack.fraction",), "each says who attacks"),)

    def unused(self) -> Iterator[Unused]:
        if not self.fraction and not self.clients:
            yield Unused((".scale", ".knowledge", ".poisoned_fraction"), "no client attacks")

    @property
    def is_omniscient(self) -> bool:
        """Whether attackers see the updates of the honest clients that train at the same time."""
        return False

    @property
    def fewest_together(self) -> int:
        """How many attackers must train together for it to work. Above one, they share a cohort."""
        return 1

    def forge(self, attackers: Trained, honest: Mapping[int, Array]) -> None:
        """Overwrite the attackers' updates. An omniscient attack is given the honest ones, by client."""


class LabelFlip(AttackOptions):
    """Attackers train on the wrong labels: of C classes, y becomes C − 1 − y."""

    type: Literal["label_flip"] = "label_flip"


class SignFlip(AttackOptions):
    """Attackers send −scale × Δ."""

    type: Literal["sign_flip"] = "sign_flip"
    scale: float = Field(1.0, gt=0, description="How many times its own update an attacker sends, reversed.")

    def forge(self, attackers: Trained, honest: Mapping[int, Array]) -> None:
        for _, result in attackers:
            result.delta *= -self.scale


class GaussianAttack(AttackOptions):
    """Attackers send Gaussian noise."""

    type: Literal["gaussian"] = "gaussian"
    scale: float = Field(1.0, gt=0, description="The noise's standard deviation.")

    def forge(self, attackers: Trained, honest: Mapping[int, Array]) -> None:
        for task, result in attackers:
            result.delta[:] = task.random("attack").normal(0, self.scale, len(result.delta))


class ALittleIsEnough(AttackOptions):
    """Attackers all send a mean of updates, shifted by a few of their deviations (Baruch et al. 2019)."""

    type: Literal["a_little_is_enough"] = "a_little_is_enough"
    scale: float = Field(1.5, gt=0, description="The shift, in standard deviations of each coordinate.")
    knowledge: Literal["attackers", "honest"] = Field(
        "attackers", description="Whose updates give the mean and the deviation."
    )

    conflicts = (*AttackOptions.conflicts, Conflict("knowledge: honest", *_LEAKS_HONEST_UPDATES))

    @property
    def is_omniscient(self) -> bool:
        return self.knowledge == "honest"

    @property
    def fewest_together(self) -> int:
        return 1 if self.is_omniscient else 2  # One update has no spread to hide in.

    def forge(self, attackers: Trained, honest: Mapping[int, Array]) -> None:
        known = np.stack(list(honest.values()) or [result.delta for _, result in attackers])
        _all_send(attackers, known.mean(axis=0) - self.scale * known.std(axis=0))


class OmniscientAttack(AttackOptions):
    """The base class of the attacks that see the honest clients' updates."""

    conflicts = (*AttackOptions.conflicts, Conflict("type", *_LEAKS_HONEST_UPDATES))

    @property
    def is_omniscient(self) -> bool:
        return True


class InnerProduct(OmniscientAttack):
    """Attackers all send −scale × the mean of the honest updates (Xie et al. 2020)."""

    type: Literal["inner_product"] = "inner_product"
    scale: float = Field(0.1, gt=0, description="ε: how many times that mean they send, reversed.")

    def forge(self, attackers: Trained, honest: Mapping[int, Array]) -> None:
        _all_send(attackers, sum(honest.values(), np.zeros(1)) * (-self.scale / len(honest)))


class Mimic(OmniscientAttack):
    """Attackers all repeat one honest client, whose updates are the least typical (Karimireddy et al. 2022)."""

    type: Literal["mimic"] = "mimic"

    def forge(self, attackers: Trained, honest: Mapping[int, Array]) -> None:
        mimicked = int(attackers[0][0].thresholds.get(_MIMICKED, -1))
        if mimicked not in honest:
            mimicked = list(honest)[_furthest_along_main_direction(list(honest.values()))]
        _all_send(attackers, honest[mimicked])
        for _, result in attackers:
            result.measurements[_MIMICKED] = mimicked


class Backdoor(AttackOptions):
    """Attackers teach the model to give one class to any input that has a trigger (Bagdasaryan et al. 2020)."""

    type: Literal["backdoor"] = "backdoor"
    target_class: int = Field(0, ge=0, description="The class that the trigger is to bring about, counted from 0.")
    poisoned_fraction: float = Field(
        0.5, gt=0, le=1, description="The share of an attacker's rows, rounded up, that get the trigger and that class."
    )
    trigger_size: int = Field(
        3, ge=1, description="The side of a square in an image's bottom right corner, or a vector's last entries."
    )
    trigger_value: float = Field(1.0, description="What the trigger holds, where pixels count from 0 to 1.")
    scale: float = Field(1.0, gt=0, description="How many times its update an attacker sends.")

    def forge(self, attackers: Trained, honest: Mapping[int, Array]) -> None:
        for _, result in attackers:
            result.delta *= self.scale

    def with_trigger(self, x: Array, spec: Spec, divisor: float) -> Array:
        """A copy of these stored rows, each with the trigger."""
        if x.dtype.names or is_ragged(x):
            raise InputError("attack: backdoor needs each input to be one array of a fixed shape, such as an image.")
        shape, value = spec.input_shape, self.trigger_value * divisor
        sides = [axis for axis in range(len(shape)) if len(shape) < 3 or axis != channel_axis(shape)]
        if any(shape[axis] < self.trigger_size for axis in sides):
            raise InputError(f"attack.trigger_size is {self.trigger_size}, but an input's shape is {shape}. Lower it.")
        if x.dtype.kind in "iu":
            value, limits = round(value), np.iinfo(x.dtype)
            least, most = (0, spec.vocabulary - 1) if spec.vocabulary else (limits.min, limits.max)
            if not least <= value <= most:
                raise InputError(
                    f"attack.trigger_value is {self.trigger_value:g}, but these inputs lie between "
                    f"{least / divisor:g} and {most / divisor:g}."
                )
        x = np.array(x)
        x[:, *(slice(-self.trigger_size if axis in sides else 0, None) for axis in range(len(shape)))] = value
        return x


AnyAttack = Annotated[
    NoAttack | LabelFlip | Mimic | SignFlip | GaussianAttack | InnerProduct | ALittleIsEnough | Backdoor, Choice("none")
]


def _all_send(attackers: Trained, update: Array) -> None:
    for _, result in attackers:
        result.delta[:] = update


def _furthest_along_main_direction(updates: Sequence[Array]) -> int:
    """Which update lies furthest from their mean along their first principal component; on a tie, the first.

    Their positions along it are the leading eigenvector of the centred Gram matrix, which the distances give.
    """
    squares = squared_distances(updates)
    gram = (squares.mean(axis=0) + squares.mean(axis=1, keepdims=True) - squares.mean() - squares) / 2
    return int(np.abs(np.linalg.eigh(gram).eigenvectors[:, -1]).round(9).argmax())


class Attack(CountingStage):
    """The stage that picks the attackers, poisons their rows, and has them forge their updates."""

    counter = "updates_forged"

    def __init__(self, options: AttackOptions, spec: Spec, clients: int, seed: int, divisor: float = 1.0) -> None:
        self.options, self._spec, self._seed, self._divisor = options, spec, seed, divisor
        if options.clients:
            self.is_attacker = np.isin(np.arange(clients), options.clients)
        else:
            # The first of one order, so that a larger fraction adds attackers to those of a smaller.
            self.is_attacker = stream(seed, "attackers").permutation(clients) < floor_of(options.fraction, clients)

    def training_rows(self, client: int, x: Array, y: Array) -> tuple[Array, Array]:
        """What a client trains on, given its own rows."""
        match self.options if self.is_attacker[client] else None:
            case LabelFlip():
                return x, ragged(list(map(self._flipped, y))) if is_ragged(y) else self._flipped(y)
            case Backdoor() as backdoor:
                ranks = stream(self._seed, "backdoor", client=client).permutation(len(y))
                poisoned, x, y = ranks < ceil_of(backdoor.poisoned_fraction, len(y)), np.array(x), np.array(y)
                x[poisoned] = backdoor.with_trigger(x[poisoned], self._spec, self._divisor)
                y[poisoned] = backdoor.target_class
        return x, y

    def triggered_rows(self, test: Split) -> Split | None:
        """The test of a backdoor: the rows of all other classes, with the trigger and the target class."""
        if not isinstance(backdoor := self.options, Backdoor):
            return None
        x = backdoor.with_trigger(test.x[test.y != backdoor.target_class], self._spec, self._divisor)
        return Split(x, np.full(len(x), backdoor.target_class), np.zeros_like(test.offsets))

    def colludes(self, client: int) -> bool:
        return self.options.fewest_together > 1 and bool(self.is_attacker[client])

    def process(self, cohort: Trained) -> None:
        options, honest = self.options, {}
        attackers = [(task, result) for task, result in cohort if self.is_attacker[task.client]]
        if options.is_omniscient:
            by_client = sorted(cohort, key=lambda each: each[0].client)
            honest = {task.client: result.delta for task, result in by_client if not self.is_attacker[task.client]}
        if len(attackers) >= options.fewest_together and (honest or not options.is_omniscient):
            options.forge(attackers, honest)
            for _, result in attackers:
                result.measurements[self.counter] = 1

    def thresholds(self, state: State) -> dict[str, float]:
        return {_MIMICKED: state[_MIMICKED]} if _MIMICKED in state else {}

    def observe(self, state: State, client: int, outcome: str, measurements: Mapping[str, float]) -> None:
        super().observe(state, client, outcome, measurements)
        if _MIMICKED in measurements and _MIMICKED not in state:
            state[_MIMICKED] = measurements[_MIMICKED]
            log.info("The attackers mimic client %d.", state[_MIMICKED])

    def start(self, state: State, plan: RunPlan) -> None:
        super().start(state, plan)
        self._check_task()
        options = self.options
        clients = len(self.is_attacker)
        if options.clients and max(options.clients) >= clients:
            raise InputError(f"attack.clients: there is no client {max(options.clients)}. They are 0 to {clients - 1}.")
        if options.fraction and not self.is_attacker.any():
            raise InputError(
                f"attack.fraction is {options.fraction:g}, which of {clients} clients is nobody. Raise it."
            )
        if options.is_omniscient and self.is_attacker.all():
            raise InputError("attack: it is made from the honest updates, but every client attacks. Leave some out.")

    def check(self, turnout: Turnout) -> None:
        attackers = int(self.is_attacker.sum())
        if not attackers:
            return
        if self.options.is_omniscient and turnout.at_work < 2:
            raise InputError(
                "attack: it is made from the updates of honest clients that train at the same time, "
                "and here one client trains at a time. Have more clients at work at once."
            )
        together = attackers * turnout.at_work / len(self.is_attacker)
        if self.options.fewest_together > 1 and together < self.options.fewest_together:
            raise InputError(
                f"attack: a_little_is_enough needs two attackers that train together, and here about {together:.2g} "
                "do. Add attackers, have more clients at work at once, or set attack.knowledge: honest."
            )

    def check_trigger(self, x: Array) -> None:
        """Refuse a backdoor whose trigger most of these training rows hold already, as a white background does."""
        backdoor = self.options
        if not isinstance(backdoor, Backdoor):
            return
        rows = x[:: -(-len(x) // _ROWS_TO_TRY)]
        changes = np.abs(backdoor.with_trigger(rows, self._spec, self._divisor) - rows.astype(np.float64))
        # Only an image's values all have one scale, on which a change can be too faint.
        is_image = rows.ndim > 2 and not self._spec.vocabulary
        faint = _FAINT * (float(rows.max()) - float(rows.min())) if is_image else 0
        is_unchanged = changes.reshape(len(rows), -1).max(axis=1) <= faint
        if is_unchanged.mean() > 0.5:
            raise InputError(
                f"attack.trigger_value is {backdoor.trigger_value:g}, which {is_unchanged.mean():.0%} of the inputs "
                "already hold in its place, or nearly, so there would be no backdoor. Give a value that stands out."
            )

    def _flipped(self, y: Array) -> Array:
        highest = 1 if self._spec.task == "multi_label" else self._spec.outputs - 1
        return np.where(y == IGNORED, y, highest - y) if self._spec.task == "next_token" else highest - y

    def _check_task(self) -> None:
        options, spec = self.options, self._spec
        if isinstance(options, LabelFlip) and spec.task == "regression":
            raise InputError("attack: label_flip needs classes, and this is a regression. Try sign_flip.")
        if isinstance(options, Backdoor) and spec.task != "classification":
            raise InputError(f"attack: backdoor needs one class for each row, and this task is {spec.task}.")
        if isinstance(options, Backdoor) and options.target_class >= spec.outputs:
            raise InputError(
                f"attack.target_class is {options.target_class}, but the classes are 0 to {spec.outputs - 1}."
            )
