"""FedDF: Lin et al. 2020, "Ensemble Distillation for Robust Model Fusion in Federated Learning".

From Σ p_k w_k, the server minimizes on its own rows

KL(softmax(mean_k f(x; w_k) / T) ‖ softmax(f(x; w) / T))

The authors stop early on validation rows. Here it takes a fixed number of steps.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveInt

from fedloom.aggregation.aggregators import BufferMean
from fedloom.algorithms.server.base import SERVER_ROWS, Strategy
from fedloom.algorithms.server.options import READS_EACH_MODEL, AveragingOptions, BuiltInStrategy
from fedloom.core.errors import InputError
from fedloom.core.options import Choice, Unused
from fedloom.training.options import Adam, AdamW, ServerTrainOptions, Sgd

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fedloom.algorithms.server.server import Server
    from fedloom.algorithms.server.upload import Upload


class Distillation(ServerTrainOptions):
    """How the server distils. The fields are those of the clients' `train`."""

    steps: int | None = Field(100, ge=1, description="Steps in each round, unless you give epochs.")
    batch_size: PositiveInt | Literal["full"] = Field(128, description="Rows per step, or full.")
    optimizer: Annotated[Sgd | Adam | AdamW, Choice("adam")] = Field(Adam(), description="The server's optimizer.")


class FedDFOptions(AveragingOptions):
    """The mean of the uploads is distilled from their ensemble, on the server's rows (Lin et al. 2020)."""

    type: Literal["FedDF"] = "FedDF"
    temperature: float = Field(1.0, gt=0, description="T: the logits of both sides are divided by this.")
    train: Distillation = Distillation()

    traits = (SERVER_ROWS,)
    conflicts = READS_EACH_MODEL

    def unused(self) -> Iterator[Unused]:
        yield from super().unused()
        yield Unused((".train.loss",), "FedDF's server minimizes the divergence from the ensemble")

    def build(self) -> Strategy:
        return self.apply_to(FedDF(self))


class FedDF(BuiltInStrategy):
    """The server that distils the ensemble of a round's models into their mean."""

    options: FedDFOptions

    def __init__(self, options: FedDFOptions) -> None:
        super().__init__(options)
        self.server_train = options.train

    def on_start(self, server: Server) -> None:
        _, targets = next(server.rows(1))
        if server.class_numbers(targets).is_floating_point():
            raise InputError("strategy: FedDF distils the probabilities of classes, and this task has none.")

    def on_upload(self, server: Server, upload: Upload) -> None:
        server.add(upload)
        server.sums.setdefault("teachers", []).append(upload)

    def on_round_end(self, server: Server) -> None:
        import torch

        uploads = server.sums["teachers"]
        teachers = [server.model(upload).eval() for upload in uploads]
        temperature = self.options.temperature

        def log_probabilities(models: list[nn.Module], inputs: Any) -> Tensor:
            logits = torch.stack([server.logits(server.forward(each, inputs)) for each in models]).mean(0)
            if logits.ndim == 1 or logits.shape[-1] == 1:  # One logit for two classes.
                logits = torch.nn.functional.pad(logits.reshape(-1, 1), (1, 0))
            return (logits / temperature).log_softmax(-1)

        def loss(model: nn.Module, inputs: Any, targets: Tensor) -> Tensor:
            with torch.no_grad():
                wanted = log_probabilities(teachers, inputs)
            return (wanted.exp() * (wanted - log_probabilities([model], inputs))).sum(-1).mean()

        buffers = BufferMean(server.is_counter)
        for upload in uploads:
            buffers.add(upload.buffers, upload.weight)
        mean = server.named(server.weights).with_vectors(server.weights + server.aggregate(), buffers.result())
        student = server.fit(mean, loss=loss)
        server.step(student - server.named(server.weights), buffers=student)
