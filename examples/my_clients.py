"""Two client methods of your own, at two depths. fedloom has both built in, with the same results."""

from torch import Tensor, nn
from torch.nn import functional

import fedloom


class Ditto(fedloom.Client):
    """Li et al. 2021. Beside the global model:  v ← v − η (g(v) + λ (v − w))."""

    def __init__(self, regularization: float = 1.0) -> None:
        self.regularization = regularization

    def train(self, task: fedloom.LocalTask) -> fedloom.Weights:
        own = self.personal_weights(task)
        task.state["own"] = task.fit(own, toward=task.weights, strength=self.regularization, personal=True)
        return task.fit(task.weights)

    def personal_weights(self, task: fedloom.LocalTask) -> fedloom.Weights:
        own: fedloom.Weights = task.state.get("own", task.weights)
        return own


class Moon(fedloom.Client):
    """Li et al. 2021. Features are drawn to the global model's, and away from the client's last ones."""

    def __init__(self, mu: float = 1.0, temperature: float = 0.5) -> None:
        self.mu = mu
        self.temperature = temperature

    def train(self, task: fedloom.LocalTask) -> fedloom.Weights:
        sent = task.model(task.weights).eval().requires_grad_(False)
        last = task.model(task.state.get("last", task.weights)).eval().requires_grad_(False)

        def loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
            outputs, features = task.features(model, inputs)
            near = functional.cosine_similarity(features, task.features(sent, inputs)[1])
            far = functional.cosine_similarity(features, task.features(last, inputs)[1])
            return task.loss(outputs, targets) + self.mu * functional.softplus((far - near) / self.temperature).mean()

        trained = task.fit(task.weights, loss=loss)
        task.state["last"] = trained
        return trained
