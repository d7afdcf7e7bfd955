import json

import numpy as np
import pytest
import safetensors.numpy
import torch

from fedloom.engine.codec import decode, encode


def stored_and_read(value):
    tree, arrays = encode(value)
    return decode(json.loads(json.dumps(tree)), safetensors.numpy.load(safetensors.numpy.save(arrays)))


def test_plain_values_keep_their_types():
    value = {1: (2, [3.0, None]), (4, "five"): {6}, "big": 2**70, "small": np.float32(0.1), "inf": float("inf")}
    assert repr(stored_and_read(value)) == repr(value)


def test_a_shared_array_is_stored_once_and_shared_again():
    shared, strided = np.arange(3.0), np.arange(6).reshape(2, 3).T
    value = [shared, shared, strided, torch.ones(2), np.array(7)]
    assert len(encode(value)[1]) == 4
    first, second, third, tensor, scalar = stored_and_read(value)
    assert first is second
    np.testing.assert_array_equal(third, strided, strict=True)
    assert torch.equal(tensor, torch.ones(2))
    assert scalar.shape == ()


@pytest.mark.parametrize("value", [object(), np.random.default_rng(0), np.array(["text"])])
def test_nothing_else_is_taken(value):
    with pytest.raises(TypeError, match="it holds a"):
        encode({"inner": [value]})
