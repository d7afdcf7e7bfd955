"""One experiment: all that decides its result."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from fedloom.aggregation.attacks.options import AnyAttack, NoAttack
from fedloom.aggregation.options import AnyAggregation, MeanAggregation, UpdateOptions
from fedloom.aggregation.privacy.options import AnyPrivacy, NoisySum, NoPrivacy
from fedloom.aggregation.server_step import ServerOptions
from fedloom.algorithms.client.base import Standard
from fedloom.algorithms.registry import AnyClient, AnyStrategy
from fedloom.algorithms.server.fedavg import FedAvgOptions
from fedloom.core.options import Options, Python
from fedloom.data.options import DataOptions
from fedloom.devices.options import DeviceOptions
from fedloom.options.compatibility import conflicts_in
from fedloom.options.stopping import EvaluationOptions, StopOptions
from fedloom.training.model_options import Linear, Model
from fedloom.training.options import TrainOptions


class Experiment(Options):
    """A federated-learning experiment. Every section is optional."""

    name: str = Field("fedloom", min_length=1, max_length=200, description="MLflow's experiment for the run.")
    seed: int = Field(0, ge=0, description="Fixes every random draw.")
    data: DataOptions = DataOptions()
    model: Model = Field(Linear(), description="The model to train.")
    train: TrainOptions = TrainOptions()
    client: AnyClient = Field(Standard(), description="What a client does with its task.")
    strategy: AnyStrategy = Field(
        FedAvgOptions(), description="When clients are sent work, and what an upload does to the model."
    )
    devices: DeviceOptions = DeviceOptions()
    attack: AnyAttack = Field(NoAttack(), description="What dishonest clients do.")
    update: UpdateOptions = UpdateOptions()
    aggregation: AnyAggregation = Field(MeanAggregation(), description="How a round's updates are combined.")
    privacy: AnyPrivacy = Field(NoPrivacy(), description="Differential privacy.")
    server: ServerOptions = ServerOptions()
    evaluation: EvaluationOptions = EvaluationOptions()
    stop: StopOptions = StopOptions()

    @model_validator(mode="after")
    def _composes(self) -> Self:
        conflict = next(conflicts_in(self), None)
        if conflict:
            raise ValueError(conflict)
        partial = self.devices.partial_work
        if partial and partial.fraction:
            if (self.train.steps or self.train.epochs) < 2:
                raise ValueError(
                    "devices.partial_work needs a task to cut short. Give train.epochs or train.steps of 2 or more"
                )
            if partial.fraction == 1 and not partial.keep:
                raise ValueError("devices.partial_work drops every client, so none could reply. Lower its fraction")
        if self.stop.epsilon and not self.privacy.has_epsilon:
            raise ValueError(
                "stop.epsilon needs an ε to watch. Give `privacy` both clipping and noise, or remove stop.epsilon"
            )
        if isinstance(self.privacy, NoisySum) and self.privacy.target_epsilon and not self.stop.round_limit:
            raise ValueError(
                "privacy.target_epsilon is spread over stop.rounds. Give stop.rounds, or a noise_multiplier instead"
            )
        return self

    def references(self, with_data: bool = True) -> list[str]:
        """Every `module:function` of the user's that these options would load; the source's only `with_data`."""
        sections = [section for _, section in self.sections() if with_data or section is not self.data.source]
        factories = [section.factory for section in sections if isinstance(section, Python)]
        losses = [section.loss for section in sections if isinstance(section, TrainOptions) and section.loss]
        metrics = [each for each in self.evaluation.metrics if ":" in each]
        return factories + losses + metrics

    def params(self) -> dict[str, str]:
        """Every option by its dotted name, defaults included."""
        return {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in flatten(self.model_dump(mode="json"))
        }


def flatten(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested mappings, with its dotted name."""
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
