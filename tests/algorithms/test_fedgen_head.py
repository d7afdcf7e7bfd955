"""FedGen feeds its generated features to the head, so that must be the layer which gives the logits."""

import pytest

from fedloom import InputError
from tests import tiny


def test_another_head_is_refused_before_any_training():
    model = {"type": "mlp", "hidden": [5], "head": ["*0"]}
    with pytest.raises(InputError, match="with an output a class"):
        tiny.start(tiny.experiment({"strategy": "FedGen", "model": model}))
