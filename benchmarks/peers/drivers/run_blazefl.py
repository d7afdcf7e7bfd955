"""FedAvg in BlazeFL, with its own server handler and client trainers."""

import os
import threading
from collections.abc import Iterator

os.environ["TQDM_DISABLE"] = "1"

import common
import torch
from blazefl import contrib
from torch import Tensor, nn


class Batches:
    """Stands in for a DataLoader, which would cost more than a batch of 10 does."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x = x
        self.dataset = y

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self.x.split(common.BATCH), self.dataset.split(common.BATCH), strict=True)


class Clients:
    def __init__(self, settings: common.Settings) -> None:
        self.settings = settings
        self.round = 0

    def get_dataloader(self, type_: object, cid: int, batch_size: int, generator: object) -> Batches:
        return Batches(*self.settings.client_data(self.round, cid))

    def set_dataset(self, type_: object, cid: int, dataset: object) -> None:
        """The clients keep no state."""


class Models:
    """BlazeFL asks for a model per client. Each thread is handed the same one again."""

    def __init__(self, settings: common.Settings) -> None:
        self.settings = settings
        self.local = threading.local()

    def select_model(self, model_name: str) -> nn.Module:
        if not hasattr(self.local, model_name):
            setattr(self.local, model_name, self.settings.new_model())
        return getattr(self.local, model_name)


def main() -> None:
    settings = common.Settings.from_arguments()
    torch.set_num_threads(1)
    settings.load()
    clients = Clients(settings)
    shared = {
        "model_selector": Models(settings),
        "dataset": clients,
        "device": "cpu",
        "num_clients": settings.clients,
        "batch_size": common.BATCH,
        "seed": 0,
    }
    server = contrib.FedAvgBaseServerHandler(
        model_name="server", global_round=settings.rounds, sample_ratio=settings.per_round / settings.clients, **shared
    )
    shared.update(model_name="client", epochs=1, lr=settings.rate)
    # Its fastest modes: threads, unless the steps are so small that they only fight over the interpreter.
    if settings.model == "linear":
        trainer = contrib.FedAvgBaseClientTrainer(**shared)
    else:
        trainer = contrib.FedAvgThreadPoolClientTrainer(num_parallels=common.CORES, **shared)

    ends = []
    while not server.is_stopped():
        clients.round = server.round
        trainer.local_process(server.downlink_package(), settings.cohort(server.round))
        for package in trainer.uplink_package():
            server.load(package)
        ends.append(common.age())
    common.report(settings, ends, server.model)


if __name__ == "__main__":
    main()
