"""FedAvg as one would write it by hand: nn.Module, torch.optim.SGD, tensors in memory, a process per core."""

import functools
import multiprocessing
from multiprocessing.connection import Connection

import common
import torch
from torch import Tensor, nn


class Borrowed(common.Settings):
    """fedloom's own clients and model, for data other than MNIST. `data` is the experiment's file."""

    @functools.cached_property
    def loaded(self) -> tuple[nn.Module, list[tuple[Tensor, Tensor]], tuple[Tensor, Tensor]]:
        from fedloom.data.preparation import prepare
        from fedloom.options.loading import load_experiment
        from fedloom.storage.store import Store
        from fedloom.training.initial import initial_module

        options = load_experiment(self.data)
        shards = prepare(options.data, options.seed, Store.at())
        kind = torch.float32 if shards.spec.vocabulary is None else torch.int64
        train, test = (
            (torch.tensor(split.x, dtype=kind), torch.tensor(split.y)) for split in (shards.train, shards.test)
        )
        clients = zip(*(each.split(shards.train.sizes.tolist()) for each in train), strict=True)
        return initial_module(options.model, shards.spec, options.seed), list(clients), test

    def load(self) -> None:
        _ = self.loaded

    def cohort(self, round: int) -> list[int]:
        """Everyone, largest first, so that dealing them out balances the processes."""
        clients = self.loaded[1]
        return sorted(range(len(clients)), key=lambda client: -len(clients[client][1]))

    def client_data(self, round: int, client: int) -> tuple[Tensor, Tensor]:
        return common.shuffled(*self.loaded[1][client], round, client)

    def test_data(self) -> tuple[Tensor, Tensor]:
        return self.loaded[2]

    def new_model(self) -> nn.Module:
        return self.loaded[0]


def main() -> None:
    settings = common.Settings.from_arguments()
    if settings.data.endswith(".json"):
        settings = Borrowed.from_arguments()
    torch.set_num_threads(1)  # No thread pool before the fork.
    settings.load()
    model = settings.new_model()
    weights = [weight.data for weight in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=settings.rate)
    central = [weight.clone().share_memory_() for weight in weights]
    sums = [[torch.zeros_like(weight).share_memory_() for weight in weights] for _ in range(common.CORES)]

    def load_central() -> None:
        for weight, value in zip(weights, central, strict=True):
            weight.copy_(value)

    def train_share(rank: int, round: int) -> int:
        examples = 0
        for total in sums[rank]:
            total.zero_()
        for client in settings.cohort(round)[rank :: common.CORES]:
            load_central()
            x, y = settings.client_data(round, client)
            common.local_epoch(model, optimizer, x, y)
            for total, weight in zip(sums[rank], weights, strict=True):
                total.add_(weight, alpha=len(y))
            examples += len(y)
        return examples

    def serve(rank: int, pipe: Connection) -> None:
        for _ in range(settings.rounds):
            pipe.send(train_share(rank, pipe.recv()))

    fork = multiprocessing.get_context("fork")
    pipes = []
    for rank in range(1, common.CORES):
        ours, theirs = fork.Pipe()
        fork.Process(target=serve, args=(rank, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)

    ends = []
    for round in range(settings.rounds):
        for pipe in pipes:
            pipe.send(round)
        examples = train_share(0, round) + sum(pipe.recv() for pipe in pipes)
        for value, total, *others in zip(central, *sums, strict=True):
            for other in others:
                total += other
            torch.div(total, examples, out=value)
        ends.append(common.age())
    load_central()
    common.report(settings, ends, model)


if __name__ == "__main__":
    main()
