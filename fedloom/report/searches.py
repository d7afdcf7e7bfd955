"""What tuning found for a setting: its trials and its winner. A sweep stores this, and its report shows it."""

from typing import Any, Literal

from pydantic import BaseModel

from fedloom.options.tuning import Range

TrialStatus = Literal["finished", "pruned", "diverged", "failed", "paused"]
"""A trial is paused only while its search is under way."""

_EDGE = 0.1


class TrialResult(BaseModel):
    """One trial of a search: its values, and how far it came."""

    number: int
    values: dict[str, Any]
    status: TrialStatus
    rounds: int | None
    """The round at which the trial was last scored."""
    score: float | None
    run_id: str | None


class SearchResult(BaseModel):
    """One setting's search: its ranges, its trials and its winner."""

    metric: str
    ranges: dict[str, Range]
    trials: list[TrialResult]
    winner: int | None
    """The number of the best trial, once the search is over, unless none finished."""
    is_over: bool

    @property
    def best(self) -> TrialResult | None:
        return None if self.winner is None else self.trials[self.winner]

    def edge(self, option: str) -> Literal["lower", "upper"] | None:
        """The end of an option's range beyond which a better value than the winner's may lie.

        That is so if the winner is in the range's outer tenth, or if no trial lay further out.
        """
        range_ = self.ranges[option]
        if not self.best:
            return None
        position = range_.position(self.best.values[option])
        if position is None:
            return None
        tried = [range_.position(trial.values[option]) or 0 for trial in self.trials if trial.status != "failed"]
        if position < 0.5 and position <= max(_EDGE, min(tried)):
            return "lower"
        if position > 0.5 and position >= min(1 - _EDGE, max(tried)):
            return "upper"
        return None
