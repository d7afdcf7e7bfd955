"""A pretrained model's folder that is saved anew is another model."""

import pytest
import safetensors.torch

import fedloom
from fedloom.flows.experiment import experiment as experiment_flow
from fedloom.sweeps.cells import identity
from tests.pretrained import tiny_models


@pytest.fixture
def options(tmp_path):
    return tiny_models.experiment(tiny_models.save_all(tmp_path), "bert", {"stop.rounds": 1})


def save_anew(options):
    file = f"{options.model.name}/model.safetensors"
    weights = {name: 2 * each for name, each in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(weights, file, {"format": "pt"})


def test_it_is_another_cell_and_is_loaded_again(options):
    cell = identity(options, "data")
    result = fedloom.simulate(options)
    save_anew(options)
    assert identity(options, "data") != cell
    assert fedloom.simulate(options).weights_sha256 != result.weights_sha256


@pytest.mark.system
def test_an_old_run_is_neither_loaded_nor_resumed_on_it(options, runtime):
    run_id = experiment_flow(options).run_id
    save_anew(options)
    for use in (lambda: fedloom.load_model(run_id), lambda: experiment_flow(options, run_id)):
        with pytest.raises(fedloom.InputError, match=f"another version of {options.model.name}"):
            use()
