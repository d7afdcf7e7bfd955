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


def as_logits(outputs: Tensor, spec: Spec) -> Tensor:
    """Under a loss of the user's, a model of two classes may give one logit, for the second."""
    if spec.task == "classification" and spec.outputs == 2 and outputs.numel() == len(outputs):
        return functional.pad(outputs.reshape(-1, 1), (1, 0))
    return outputs
