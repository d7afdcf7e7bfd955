"""The default loss of each kind of task: the mean over a batch."""

from torch import Tensor
from torch.nn import functional

from fedloom.data.shards import Spec
from fedloom.training.protocol import Loss


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return functional.mse_loss(outputs.reshape(targets.shape), targets)


def default_loss(spec: Spec) -> Loss:
    return squared_error if spec.task == "regression" else cross_entropy
