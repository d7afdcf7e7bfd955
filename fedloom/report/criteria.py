"""What a sweep's settings are judged by. Its tuning and its report both ask here, so they cannot disagree."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from pydantic import BaseModel

from fedloom.options.columns import score_of, used_column
from fedloom.options.experiment import Experiment
from fedloom.options.main_metric import MainMetric
from fedloom.options.report import ReportOptions
from fedloom.options.stopping import BUILT_IN_METRICS, Target
from fedloom.report.units import lower_is_better


class MainScores(BaseModel, frozen=True):
    """What the options of a sweep's settings say about their main metrics."""

    named: list[str] = []
    """The metrics that `evaluation.main` names."""
    own: list[str] = []
    """The user's own metrics that lead a run by default."""
    lower_is_better: dict[str, bool] = {}
    """The direction that `evaluation.direction` gives each of these metrics."""

    @classmethod
    def of(cls, experiments: Iterable[Experiment]) -> Self:
        named: set[str] = set()
        own: set[str] = set()
        directions: dict[str, bool] = {}
        for options in experiments:
            main = MainMetric.of(options, ())
            if options.evaluation.main:
                named.add(main.name)
            elif main.name in options.evaluation.own_metrics:
                own.add(main.name)
            if options.evaluation.direction:
                directions[main.name] = bool(main.lower_is_better)
        return cls(named=sorted(named), own=sorted(own), lower_is_better=directions)


@dataclass(frozen=True)
class Criteria:
    """The score that leads a sweep, and which way each metric is better."""

    mains: MainScores = field(default_factory=MainScores)
    report: ReportOptions = field(default_factory=ReportOptions)
    target: Target | None = None

    @property
    def asked(self) -> list[str]:
        """The scores that the user asked for, in the order in which they lead."""
        in_report = list(self.report.metric_names)
        if self.target:
            in_report.append(self.target.metric)
        return [*self.mains.named, *filter(None, map(score_of, in_report))]

    def leading_score(self, logged: Sequence[Collection[str]]) -> str | None:
        """The score by which settings are compared, given the columns that each of them has values in.

        One that the user asked for leads if any setting has it. A default is one that all have, if there is any.
        """

        def have(score: str) -> list[bool]:
            columns = (f"test_{score}", f"validation_{score}")
            return [any(used_column(column, each) for column in columns) for each in logged]

        asked = [score for score in self.asked if any(have(score))]
        defaults = [score for score in (*self.mains.own, *BUILT_IN_METRICS) if any(have(score))]
        # Every kind of task has a loss, and the losses of different kinds do not compare.
        common = [score for score in defaults if all(have(score)) and score != "loss"]
        candidates = [*asked, *common, *defaults]
        return candidates[0] if candidates else None

    def is_lower_better(self, metric: str) -> bool | None:
        """Whether lower values of a metric are better. None where neither an option nor its name says."""
        said = dict(self.mains.lower_is_better)
        if self.target and self.target.direction:
            score = score_of(self.target.metric)
            if score:
                said.setdefault(score, self.target.direction == "below")
        for name, way in self.report.better.items():
            said[score_of(name) or name] = way == "lower"
        return said.get(score_of(metric) or metric, lower_is_better(metric))
