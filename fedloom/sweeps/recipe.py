"""How one setting's options are put together, from what it inherits and from what it sets itself."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedloom.core.errors import InputError
from fedloom.core.options import Options, tag_of
from fedloom.options.experiment import Experiment
from fedloom.options.loading import inherit, validate
from fedloom.options.overrides import override, sets
from fedloom.options.schema import Section, member_for, members
from fedloom.options.tuning import Range, Values
from fedloom.training.options import TrainOptions


class Built(NamedTuple):
    """A setting's options, without those that it has no use for."""

    experiment: Experiment
    unused: dict[str, str]
    """The options that were left out, each with the reason."""


@dataclass(frozen=True)
class Recipe:
    """A setting's options are the base, then its variant's changes, then its values on the grid and the tuned ones."""

    name: str
    base: Mapping[str, Any]
    changes: Mapping[str, Any]
    on_grid: Values
    own_axes: Collection[str]
    """The options of the variant's own grid and tune. Those of the sweep's are inherited."""
    bypassed: Collection[str] = ()
    """The inherited options of `train` that the user's client goes around."""

    def sets_itself(self, option: str) -> bool:
        """Whether the variant sets an option itself, as opposed to inheriting it."""
        return option in self.own_axes or sets(self.own({}), option)

    def own(self, tuned: Values) -> dict[str, Any]:
        """The overrides that the variant itself asks for. Each has to act in one of its settings."""
        values = self.on_grid | tuned
        return {**self.changes, **{option: values[option] for option in values if option in self.own_axes}}

    def build(self, tuned: Values) -> Built:
        """The setting's options with these values of the tuned ones."""
        # A section goes in before the options inside it, however the grid was ordered.
        values = dict(sorted((self.on_grid | tuned).items(), key=lambda item: item[0].count(".")))
        start = override(Experiment, self.base, self.changes)
        merged = override(Experiment, start, values)
        lacking = {option: _type_without(merged, option) for option in values if option not in self.own_axes}
        foreign = {option: f"{tag} has no such option" for option, tag in lacking.items() if tag}
        if foreign:
            applicable = {option: values[option] for option in values if option not in foreign}
            merged = override(Experiment, start, applicable)
        experiment, unused = inherit(self.base, merged | {"name": self.name}, {})
        if self.bypassed:
            train = _without(experiment.train, self.bypassed)
            experiment = validate(Experiment, dict(experiment) | {"train": train})
        bypassed = dict.fromkeys(self.bypassed, "your client goes around it")
        return Built(experiment, unused | foreign | bypassed)

    def unused(self, ranges: Mapping[str, Range]) -> dict[str, str]:
        """The options that change nothing, whatever the tuned values are, each with the reason."""
        first, *others = (self.build(values).unused for values in extremes(ranges))
        fixed = {option: first[option] for option in first.keys() - ranges if all(option in each for each in others)}
        tuned = {option: self._why_idle(option, ranges) for option in ranges}
        return dict(sorted(fixed.items())) | {option: reason for option, reason in tuned.items() if reason}

    def _why_idle(self, option: str, ranges: Mapping[str, Range]) -> str | None:
        """The reason why no value of a tuned option changes the setting's options, or None if one does."""
        reason = None
        for others in extremes(ranges):
            try:
                built = [self.build(others | {option: value}) for value in ranges[option].values]
            except InputError:
                return None  # A value that is refused has an effect.
            reasons = [each.unused[option] for each in built if option in each.unused]
            if not reasons or any(each.experiment != built[0].experiment for each in built):
                return None
            reason = reasons[0]
        return reason


def middles(ranges: Mapping[str, Range]) -> Values:
    """Each tuned option at the middle of its range."""
    return {option: range_.middle for option, range_ in ranges.items()}


def extremes(ranges: Mapping[str, Range]) -> list[Values]:
    """The middles, and then each option in turn at each end of its range, or at each of its choices."""
    usual = middles(ranges)
    return [usual, *(usual | {option: value} for option, range_ in ranges.items() for value in range_.values)]


def _without(train: TrainOptions, options: Collection[str]) -> TrainOptions:
    """The training options, where those that `options` lists by dotted name are back at their defaults."""

    def defaults(section: Options, prefix: str) -> dict[str, Any]:
        fields = type(section).model_fields
        return {
            name: fields[name].get_default(call_default_factory=True) for name in fields if prefix + name in options
        }

    optimizer = train.optimizer
    if "train.optimizer.type" in options:
        # The client may still read the rate, whose default depends on the type.
        optimizer = TrainOptions().optimizer.model_copy(update={"learning_rate": optimizer.learning_rate})
    optimizer = optimizer.model_copy(update=defaults(optimizer, "train.optimizer."))
    return train.model_copy(update=defaults(train, "train.") | {"optimizer": optimizer})


def _type_without(options: Mapping[str, Any], option: str) -> str | None:
    """The type that an option's section has, if that type lacks the option and another type has it.

    For strategy.buffer_size under FedAvg, that is "FedAvg".
    """
    section: Section | None = Experiment
    alternatives: list[Section] = []
    given: Any = options
    for key in option.split("."):
        if section is None:
            return None
        if key not in section.model_fields:
            another_has_it = any(key in each.model_fields for each in alternatives)
            return tag_of(section) if another_has_it else None
        field = section.model_fields[key]
        given = given.get(key) if isinstance(given, Mapping) else None
        tag = given.get("type") if isinstance(given, Mapping) else given
        section = member_for(field, tag)
        alternatives = members(field)
    return None
