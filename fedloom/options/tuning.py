"""What a sweep tunes, and how: the ranges under `tune`, and the options under `tuning`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, FiniteFloat, StrictInt, TypeAdapter, ValidationError, field_validator

from fedloom.core.errors import suggestion
from fedloom.core.options import Options
from fedloom.options.stopping import lower_is_better

Kind = Literal["log_uniform", "uniform", "integer", "choice"]
Tune = dict[str, dict[Kind, list[Any]]]
"""Ranges as they are written: {option: {kind: values}}."""

Values = dict[str, Any]
"""A value for each of some options, by their dotted names."""

_KINDS: tuple[Kind, ...] = get_args(Kind)
_EXAMPLE = "{log_uniform: [0.001, 1]}"
_Positive = Annotated[FiniteFloat, Field(gt=0)]
_ENDS: dict[Kind, tuple[Any, str]] = {
    "log_uniform": (tuple[_Positive, _Positive], "two numbers above 0"),
    "uniform": (tuple[FiniteFloat, FiniteFloat], "two numbers"),
    "integer": (tuple[StrictInt, StrictInt], "two whole numbers"),
}


class TuningOptions(Options):
    """How the ranges under `tune` are searched, for each setting."""

    trials: int = Field(20, ge=1, le=1000, description="How many sets of values to try for each setting.")
    metric: str | None = Field(
        None,
        description="The metric on validation data that ranks the trials. Default: the task's main one.",
    )
    direction: Literal["maximize", "minimize"] | None = Field(
        None, description="By default minimize for losses and errors, and maximize for the rest."
    )
    pruner: Literal["halving", "none"] = Field(
        "halving", description="With halving, only the best third goes on after 1/9 and after 1/3 of a run."
    )

    @field_validator("metric")
    @classmethod
    def _is_on_validation_data(cls, metric: str | None) -> str | None:
        if metric is not None and "validation" not in metric.split("_"):
            raise ValueError(
                f"trials are ranked on validation data alone, and '{metric}' is not. Write it as validation_accuracy"
            )
        return metric

    def count(self, ranges: Mapping[str, "Range"]) -> int:
        """The trials of one search, which are fewer than asked for if the ranges hold fewer sets of values."""
        return int(min(self.trials, math.prod(each.size for each in ranges.values())))

    def minimizes(self, metric: str) -> bool:
        return self.direction == "minimize" if self.direction else lower_is_better(metric)


@dataclass(frozen=True)
class Range:
    """The values that one option may take."""

    kind: Kind
    values: list[Any]
    """The choices, or else the lowest and the highest value."""

    @property
    def size(self) -> float:
        if self.kind == "choice":
            return len(self.values)
        return self.values[1] - self.values[0] + 1 if self.kind == "integer" else math.inf

    @property
    def middle(self) -> Any:
        """The value that stands for the range before it is searched. Of choices, it is the first."""
        return self.values[0] if self.kind == "choice" else self.at(0.5)

    def at(self, share: float) -> Any:
        """The value that lies at a share of the range, from 0 up to but not including 1."""
        if self.kind == "choice":
            return self.values[int(share * self.size)]
        low, high = self.values
        if self.kind == "integer":
            return low + int(share * self.size)
        if self.kind == "log_uniform":
            return self.rounded(low * (high / low) ** share)
        return self.rounded(low + share * (high - low))

    def rounded(self, value: float) -> float:
        """A real value to three digits, as a paper would print it, or to more where the range is narrow."""
        low, high = self.values
        scale = min(value, high - low) if self.kind == "log_uniform" else high - low
        decimals = 2 - math.floor(math.log10(scale))
        return float(min(max(round(value, decimals), low), high))

    def position(self, value: Any) -> float | None:
        """Where a value lies, from 0 at the low end to 1 at the high one. None among choices that have no order."""
        if self.kind == "choice":
            is_ordered = len(self.values) > 2 and all(type(each) in (int, float) for each in self.values)
            return sorted(self.values).index(value) / (len(self.values) - 1) if is_ordered else None
        on_scale = math.log if self.kind == "log_uniform" else float
        low, high = map(on_scale, self.values)
        return float((on_scale(value) - low) / (high - low))


def ranges_of(tune: Tune) -> dict[str, Range]:
    return {option: Range(*written) for option, by_kind in tune.items() for written in by_kind.items()}


def as_tune(given: Any) -> Tune:
    """Each option by its dotted name, whether it was written dotted or nested, with its checked range."""
    if not isinstance(given, Mapping | None):
        raise ValueError(f"write a line for each option, such as `train.optimizer.learning_rate: {_EXAMPLE}`")
    return {option: {kind: _checked(option, kind, values)} for option, kind, values in _written(given or {}, "")}


def _written(section: Mapping[str, Any], path: str) -> Iterator[tuple[str, Any, Any]]:
    """Each range in a section whose dotted name is `path`, as its option, its kind and its unchecked values."""
    kinds = [key for key in section if key in _KINDS]
    if path and len(kinds) > 1:
        raise ValueError(f"{path} has both {kinds[0]} and {kinds[1]}. Keep one")
    for key, value in section.items():
        name = f"{path}.{key}".lstrip(".")
        option, _, last = name.rpartition(".")
        if isinstance(value, Mapping) and value:
            yield from _written(value, name)
        elif option and last in _KINDS:
            yield option, last, value
        else:
            hint = suggestion(last, _KINDS)
            if path and hint.endswith("?"):
                raise ValueError(f"{option} has no kind of range '{last}'. {hint}")
            raise ValueError(f"{name} needs a range, such as {_EXAMPLE}. The kinds are {', '.join(_KINDS)}")


def _checked(option: str, kind: Kind, values: Any) -> list[Any]:
    if kind == "choice":
        if not isinstance(values, list) or not values or any(values.count(each) > 1 for each in values):
            raise ValueError(f"{option}: choice needs a list of different values, such as [1, 5], not {values!r}")
        return values
    pair, wanted = _ENDS[kind]
    mistake = f"{option}: {kind} needs {wanted}, the lower one first, not {values!r}"
    try:
        low, high = TypeAdapter(pair).validate_python(values)
    except ValidationError:
        raise ValueError(mistake) from None
    if not low < high:
        raise ValueError(mistake)
    return [low, high]
