"""NaN in the arrays is refused before training, unless the user's model or loss deals with it."""

import numpy as np
import pytest
from torch import nn

from fedloom import Data, InputError
from tests.data.simulated import CLIENTS, X, held_out, last, simulate

CLASSES = X.argmax(1)


class Filling(nn.Linear):
    def __init__(self, spec=None):
        super().__init__(3, 3)

    def forward(self, x):
        return super().forward(x.nan_to_num())


def with_nan(array, row):
    array = array.copy()
    array[row, 0] = np.nan
    return array


def data_with_nan(row):
    x = with_nan(X, row)
    return Data((x[:200], CLASSES[:200]), (x[200:], CLASSES[200:]), clients=CLIENTS)


@pytest.mark.parametrize(
    ("data", "where"),
    [
        (data_with_nan(77), "Row 77 of the source's training"),
        (data_with_nan(205), "Row 5 of the source's test"),
        (held_out(with_nan(X, 31)), "Row 31 of the source's training"),
    ],
)
def test_nan_that_reaches_the_loss_is_refused(data, where):
    with pytest.raises(InputError, match=f"{where} data holds NaN"):
        simulate(data)


def test_a_model_that_fills_nan_in_trains():
    assert last(simulate(data_with_nan(77), model=Filling, rounds=20), "test_accuracy") > 0.8
