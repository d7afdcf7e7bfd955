"""Code that would fail obscurely, or silently not train, is refused before training."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedloom import InputError
from tests.data.simulated import X, held_out, last, simulate

CLASSES = X.argmax(1)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, outputs, y):
        return functional.cross_entropy(outputs / self.temperature, y)


def test_a_loss_with_a_parameter_of_its_own_is_refused_unless_that_is_frozen():
    with pytest.raises(InputError, match=r"train\.loss has a trainable parameter"):
        simulate(held_out(CLASSES), loss=Tempered(), rounds=1)
    frozen = simulate(held_out(CLASSES), loss=Tempered().requires_grad_(False), rounds=1)
    assert last(frozen, "test_loss") == pytest.approx(last(simulate(held_out(CLASSES), rounds=1), "test_loss"))


def test_so_is_a_function_that_holds_one():
    centres = nn.Parameter(torch.zeros(3, 3))

    def centre_loss(outputs, y):
        return functional.cross_entropy(outputs, y) + (outputs - centres[y]).square().mean()

    with pytest.raises(InputError, match=r"train\.loss has a trainable parameter"):
        simulate(held_out(CLASSES), loss=centre_loss, rounds=1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("client", [{}, {"client": "FedPer"}])
def test_a_scripted_layer_is_refused(client):
    def model(spec):
        return nn.Sequential(torch.jit.script(nn.Linear(3, 3)), nn.Linear(3, 3))

    with pytest.raises(InputError, match="TorchScript"):
        simulate(held_out(CLASSES), model=model, **client)


def test_a_metric_that_torch_cannot_take_of_one_clients_rows_leaves_that_client_out():
    def lowest_of_last_class(outputs, y):
        return outputs[y == 2, 2].min()

    data = held_out(CLASSES, test_clients=CLASSES[200:])
    evaluation = {"metrics": [lowest_of_last_class], "main": "lowest_of_last_class", "direction": "above"}
    result = simulate(data, client="Ditto", rounds=1, evaluation=evaluation)
    own = nn.Linear(3, 3)
    own.load_state_dict(result.personal_weights(2))
    wanted = lowest_of_last_class(own(torch.tensor(X[200:])), torch.tensor(CLASSES[200:]))
    assert last(result, "personal_test_lowest_of_last_class") == pytest.approx(wanted.item(), abs=1e-5)
