"""A data option that cannot change the run is refused."""

import pytest

import fedloom
from tests.data.helpers import refusal
from tests.data.simulated import X, held_out, simulate

TABLE = {"type": "tabular", "path": "a.csv", "output_column": "y"}


@pytest.mark.parametrize(
    ("data", "option"),
    [
        ({"source": TABLE | {"test_path": "b.csv"}, "test_split": 0.3}, "data.test_split"),
        ({"source": TABLE, "test_set": "matched"}, "data.test_set"),
        ({"source": {"type": "interactions", "path": "a", "hold_out_last": False, "time_column": "t"}}, "time_column"),
    ],
)
def test_the_options_alone_show_it(data, option):
    with pytest.raises(fedloom.InputError, match=f"{option}.* cannot change this run"):
        fedloom.simulate({"data": data})


def test_only_the_data_shows_it(tmp_path):
    with pytest.raises(fedloom.InputError, match="test_split cannot change this run"):
        simulate(held_out(X.argmax(1)), data={"test_split": 0.3})
    pytest.importorskip("datasets").Dataset.from_dict({"x": X, "y": X.argmax(1)}).save_to_disk(tmp_path)
    assert "context_length cannot change" in refusal({"type": "huggingface", "path": tmp_path, "context_length": 9})
