"""Three strategies whose server does more than average, each written with the public interface alone."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedloom import Server, Strategy, Upload, Weights


class FedDF(Strategy):
    """Lin et al. 2020. The mean of the uploads is distilled from their ensemble, on the server's rows."""

    def on_upload(self, server: Server, upload: Upload) -> None:
        server.add(upload)
        server.sums.setdefault("teachers", []).append(upload)

    def on_round_end(self, server: Server) -> None:
        teachers = [server.model(upload).eval() for upload in server.sums["teachers"]]

        def loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
            with torch.no_grad():
                wanted = torch.stack([teacher(inputs) for teacher in teachers]).mean(0)
            return functional.cross_entropy(model(inputs), wanted.softmax(1))

        student = server.fit(server.weights + server.aggregate(), loss=loss, steps=100)
        server.step(student - server.named(server.weights), buffers=student)


class FedLAW(Strategy):
    """Li et al. 2023.  w ← exp(b) Σ softmax(a)_k w_k, where a and b are learnt on the server's rows."""

    def __init__(self, epochs: int = 5, learning_rate: float = 0.01) -> None:
        self.epochs = epochs
        self.learning_rate = learning_rate

    def on_upload(self, server: Server, upload: Upload) -> None:
        server.sums.setdefault("uploads", []).append(upload)

    def on_round_end(self, server: Server) -> None:
        uploads = server.sums["uploads"]
        models = torch.stack([server.named(upload).vector for upload in uploads])
        sizes = models.new_tensor([upload.weight for upload in uploads])
        a = (sizes / sizes.sum()).log().requires_grad_()
        b = models.new_zeros((), requires_grad=True)

        def merged() -> Weights:
            return server.named(b.exp() * a.softmax(0) @ models)

        optimizer = torch.optim.Adam([a, b], self.learning_rate)
        for inputs, targets in server.batches(epochs=self.epochs):
            optimizer.zero_grad()
            server.loss(server.forward(merged(), inputs), targets).backward()
            optimizer.step()
        server.step(merged() - server.named(server.weights))


class ByLayer(Strategy):
    """Each client is sent, for each tensor, a mean of the latest uploads, weighted by likeness to its own."""

    leads_with_own_models = True

    def __init__(self, sharpness: float = 10.0) -> None:
        self.sharpness = sharpness
        self.latest: dict[int, Weights] = {}

    def on_upload(self, server: Server, upload: Upload) -> None:
        self.latest[upload.client] = server.named(upload)

    def on_round_end(self, server: Server) -> None:
        pass  # There is no global model to step.

    def assign(self, server: Server, client: int) -> Weights:
        if client not in self.latest:
            return server.named(server.weights)
        mixed = {}
        for name, own in self.latest[client].items():
            others = torch.stack([weights[name].flatten() for weights in self.latest.values()])
            shares = (self.sharpness * functional.cosine_similarity(others, own.flatten())).softmax(0)
            mixed[name] = (shares @ others).view_as(own)
        return server.named(mixed)

    def own_models(self, server: Server) -> Iterator[Weights]:
        return (self.assign(server, client) for client in range(server.clients))
