"""Training on the device that FEDLOOM_TEST_DEVICE names, by default the CPU. `benchmarks/gpu.sh` runs these on a GPU.

They need no server, and nothing from conftest.py.
"""

import os

import numpy as np
import pytest
import torch

import fedloom
from fedloom.engine.simulate import finish
from fedloom.training.isolation import repeatable_on_cuda
from tests import tiny
from tests.pretrained import tiny_models

pytestmark = pytest.mark.system

DEVICE = os.environ.get("FEDLOOM_TEST_DEVICE", "cpu")


def rows(shape):
    random, count = np.random.default_rng(0), 54
    kind = {"vocabulary": 80} if len(shape) == 1 else {"scale_pixels": True}
    x, y = random.integers(80, size=(count, *shape), dtype=np.uint8), np.arange(count) % 10
    return fedloom.Data((x, y), (x[:20], y[:20]), clients=np.arange(count) // 20, **kind)


def own(name, shape, overrides=None, **arguments):
    return {
        "data.source": {"type": "python", "factory": "tests.gpu.test_device:rows", "args": {"shape": shape}},
        "model": {"type": "python", "factory": "benchmarks.own_models:build", "args": {"name": name, **arguments}},
        "train.optimizer.learning_rate": 0.01,
        "stop.rounds": 1,
    } | (overrides or {})


MNIST, CIFAR = (1, 28, 28), (3, 16, 16)
ADAMW = {"type": "adamw", "learning_rate": 0.01, "epsilon": 0.01}
RUNS = {
    "2nn": own("Perceptron", MNIST),
    "2nn under FedProx": own("Perceptron", MNIST, {"train.proximal_mu": 0.1}),
    "lenet": own("LeNet", MNIST, {"train.augment": ["random_crop", "horizontal_flip", "cutout"]}),
    "resnet": own("ResNet8", CIFAR, {"train.clip_gradient_norm": 1, "client": "FedBN", "data.test_set": "matched"}),
    "lstm": own("Lstm", (12,)),
    "adamw with its state": {"model": "mlp", "train.optimizer": ADAMW, "train.keep_state": True},
    "scaffold": {"strategy": "SCAFFOLD"},
    "ditto": {"client": "Ditto"},
    "moon": {"client": "MOON", "model": "mlp"},
    "dp-sgd": {"privacy": {"type": "example", "noise_multiplier": 0.5}},
}


def trained(options, device):
    """The weights' change over the run, and their hash."""
    run = tiny.start(options, device=device)
    assert run.context.setup.device.type == device
    start = tiny.flat(run.model_store.state_dict()).copy()
    result = finish(run)
    return tiny.flat(result.weights) - start, result.weights_sha256


def check(options, reference, reference_device):
    (found, bits), (wanted, _) = trained(options, DEVICE), trained(reference, reference_device)
    assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted)
    assert trained(options, DEVICE)[1] == bits


@pytest.mark.parametrize("name", RUNS)
def test_a_run_agrees_with_the_cpus_plain_loop_and_repeats_its_bits(name):
    check(tiny.experiment(RUNS[name]), tiny.experiment(RUNS[name] | {"train.trainer": "plain"}), "cpu")


def test_a_cohort_draws_its_dropout_as_the_devices_plain_loop_does():
    run = own("Perceptron", MNIST, dropout=0.5)
    check(tiny.experiment(run), tiny.experiment(run | {"train.trainer": "plain"}), DEVICE)


@pytest.mark.parametrize("model", ["bert", "gpt"])
def test_lora_agrees_with_the_cpu_and_repeats_its_bits(model, tmp_path):
    options = tiny_models.experiment(tiny_models.save_all(tmp_path), model, {"train.optimizer": ADAMW})
    check(options, options, "cpu")


def test_cudas_settings_hold_only_while_fedloom_computes():
    def settings():
        return torch.backends.cudnn.conv.fp32_precision, torch.are_deterministic_algorithms_enabled()

    before = settings()
    with repeatable_on_cuda():
        assert settings() == ("ieee", True) != before
    assert settings() == before
