"""A sweep: many experiments that differ in a few options, and how they are compared."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import available_timezones

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, TypeAdapter, field_validator

from fedloom.core.errors import InputError, suggestion
from fedloom.core.live import with_references
from fedloom.core.options import Location, Options
from fedloom.options.experiment import Experiment, flatten
from fedloom.options.loading import read_options, validate
from fedloom.options.overrides import override
from fedloom.options.report import ReportOptions
from fedloom.options.stopping import Target
from fedloom.options.tuning import Tune, TuningOptions, as_tune

MOST_CELLS = 100_000

Grid = dict[str, list[Any]]


def as_grid(given: Any) -> Grid:
    """A grid as the user wrote it, dotted or nested, with each option's values under its dotted name."""
    if not isinstance(given, Mapping | None):
        raise ValueError("write a line for each option, such as `train.epochs: [1, 5]`")
    grid = dict(flatten(given or {}))
    for option, values in grid.items():
        if not isinstance(values, list) or not values:
            raise ValueError(f"{option} needs a list of values to try, such as [1, 5], not {values!r}")
    return grid


def _as_text(label: Any) -> Any:
    return str(label) if isinstance(label, int | float) else label


def _one_line(label: str) -> str:
    if not label.strip() or not label.isprintable() or len(label) > 200:
        raise ValueError(f"{label!r} cannot be a name. Write one line of at most 200 characters")
    return label


def _read_base(base: Any) -> Any:
    """Read the base, but do not validate it: alone it may lack what the variants or the grid supply."""
    if isinstance(base, Experiment):
        return with_references(base.model_dump(mode="json"))
    if isinstance(base, str | Path):
        return read_options(Path(TypeAdapter(Location).validate_python(base)))
    return {} if base is None else base


Label = Annotated[str, BeforeValidator(_as_text), AfterValidator(_one_line)]
"""A user's name for something, which YAML may have read as a number."""

# What may be written for `seeds` and `base`. Each title is that of a tab in Prefect's form.
_GivenSeeds = (
    Annotated[list[NonNegativeInt], Field(min_length=1)] | Annotated[int, Field(ge=1, title="how many")] | None
)
_GivenBase = Annotated[Experiment, Field(title="options")] | Annotated[str, Field(title="file")]


class CronSchedule(Options):
    """When `fedloom up` runs the sweep."""

    cron: str = Field(description="Minute, hour, day, month and weekday, such as '0 2 * * *'.")
    timezone: str = Field("UTC", description="The clock that cron follows, such as Europe/Zurich.")
    fresh_seeds: int = Field(
        0, ge=0, le=1000, description="New seeds that each firing adds, so that the intervals narrow."
    )

    @field_validator("timezone")
    @classmethod
    def _is_known(cls, timezone: str) -> str:
        known = available_timezones() | {"UTC"}
        if timezone not in known:
            hint = suggestion(timezone, known)
            if not hint.endswith("?"):
                hint = "Write it as Europe/Zurich"
            raise ValueError(f"there is no time zone '{timezone}'. {hint}")
        return timezone


class Comparison(Options):
    """Variants × grid × seeds of one experiment, and a report that compares them."""

    name: Label = Field("sweep", description="MLflow's experiment for the runs, and the report's title.")
    variants: dict[Label, dict[str, Any]] = Field(
        {},
        description='Each label with its changes to the base, such as {"async": {"strategy": "FedAsync"}}. '
        "A variant may have a grid and a tune of its own.",
    )
    grid: Annotated[Grid, BeforeValidator(as_grid)] = Field(
        {}, description='Each option with the values to try, such as {"train.epochs": [1, 5]}.'
    )
    tune: Annotated[Tune, BeforeValidator(as_tune, json_schema_input_type=dict[str, Any])] = Field(
        {},
        description="Each option to tune for every setting, with its range, such as "
        '{"train.optimizer.learning_rate": {"log_uniform": [0.001, 1]}}. Also uniform, integer and choice.',
    )
    tuning: TuningOptions = TuningOptions()
    seeds: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = Field(
        None, description="The seeds, or how many. Default: the base's seed alone."
    )
    sample: int | None = Field(
        None, ge=1, description="Try only this many points of each variant's grid, drawn at random."
    )
    baseline: Label | dict[str, Any] | None = Field(
        None, description="What the rest is compared with: a variant's label, or values from the grid."
    )
    target: Target | None = Field(
        None, title="Target", description="Report the cost of reaching it. Default: the base's stop.target."
    )
    report: ReportOptions = Field(ReportOptions(), description="The table for a paper. Changing it reruns no cell.")
    base: Annotated[dict[str, Any], BeforeValidator(_read_base, json_schema_input_type=_GivenBase)] = Field(
        {}, description="The experiment that every cell starts from: its options, or the path of its file."
    )

    @field_validator("variants", mode="before")
    @classmethod
    def _each_is_changes(cls, variants: Any) -> Any:
        if not isinstance(variants, Mapping | None):
            raise ValueError("write a line for each label, such as `async: {strategy: FedAsync}`")
        checked = {}
        for label, changes in (variants or {}).items():
            if not isinstance(changes, Mapping | None):
                raise ValueError(f"{label} needs options, such as {{strategy: FedAsync}}, not {changes!r}")
            checked[label] = dict(changes or {})
            for key, read in (("grid", as_grid), ("tune", as_tune)):
                try:
                    checked[label][key] = read(checked[label].get(key))
                except ValueError as error:
                    raise ValueError(f"in the {key} of {label}, {error}") from None
        return checked

    @field_validator("seeds", mode="before", json_schema_input_type=_GivenSeeds)
    @classmethod
    def _count_is_first_seeds(cls, seeds: Any) -> Any:
        if not isinstance(seeds, int) or isinstance(seeds, bool):
            return seeds
        if not 1 <= seeds <= MOST_CELLS:
            raise ValueError(f"{seeds} is not a count of seeds. To run seed {seeds} alone, write [{seeds}]")
        return list(range(seeds))

    @field_validator("seeds")
    @classmethod
    def _each_once(cls, seeds: list[int] | None) -> list[int] | None:
        if seeds and len(set(seeds)) < len(seeds):
            raise ValueError("a seed is listed twice, which would count one run as two. Remove one")
        return seeds


class Sweep(Comparison):
    """A sweep file."""

    schedule: CronSchedule | None = Field(None, description="When `fedloom up` runs it.")


def load_sweep(given: Path | Mapping[str, Any], overrides: Mapping[str, Any] = {}) -> Sweep:
    """Load and validate a sweep. Its name is by default the file's.

    Those of `overrides` that are no option of a sweep change its base.
    """
    options = {"name": given.stem, **read_options(given)} if isinstance(given, Path) else dict(given)
    misplaced = [key for key in options if key in Experiment.model_fields and key not in ("name", "seed")]
    if misplaced:
        where = f"{given}: " if isinstance(given, Path) else ""
        single = "`fedloom run`" if isinstance(given, Path) else "fedloom.run"
        raise InputError(
            f"{where}{misplaced[0]} is an option of an experiment, so it belongs under `base:`. "
            f"To run a single experiment, use {single}."
        )
    own_fields = set(Sweep.model_fields) - {"base"}
    own = {key: value for key, value in overrides.items() if key.partition(".")[0] in own_fields}
    sweep = validate(Sweep, override(Sweep, options, own))
    changes = {key.removeprefix("base."): value for key, value in overrides.items() if key not in own}
    return sweep.model_copy(update={"base": override(Experiment, sweep.base, changes)})
