"""The head is the layer that computes the output, and the features are its input, one vector for each row."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import fedloom
from fedloom.engine.checkpoints import Checkpoints
from fedloom.engine.simulate import finish
from fedloom.storage.store import Store
from tests import tiny
from tests.training.test_users_models import Calling, options

FEDPER = {"client": "FedPer"}


def dense(inputs=6, outputs=6, bias=False):
    return nn.Linear(inputs, outputs, bias)


def model(function, **parts):
    """`function(module, hidden)` computes the output, from these parts and a body that is declared last."""
    return lambda: Calling(lambda m, x: function(m, m.body(x).relu()), **parts, body=dense(4))


def norm_last():
    return Calling(lambda m, x: m.fc2(m.norm(m.fc1(x))), fc1=dense(4), fc2=dense(6, 3), norm=nn.LayerNorm(6))


def in_parts(m, hidden):
    output = hidden.new_zeros(len(hidden), 3)
    output[:, :2] = m.a(hidden)
    output[:, 2:] = m.b(hidden)
    return output


HEADS = {
    "a norm declared last": (norm_last, "fc2.weight"),
    "declared first": (model(lambda m, h: m.out(h).log_softmax(1), out=dense(6, 3, True)), "out.weight out.bias"),
    "an auxiliary output": (
        model(lambda m, h: {"aux": m.aux(h), "logits": m.out(h)}, out=dense(6, 3), aux=dense()),
        "out.weight",
    ),
    "a scale after it": (
        model(lambda m, h: m.out(h) * m.scale, out=dense(6, 3), scale=nn.Parameter(torch.ones(1))),
        "out.weight scale",
    ),
    "a norm after it": (
        model(lambda m, h: m.norm(m.out(h)), out=dense(6, 3), norm=nn.BatchNorm1d(3, affine=True)),
        "out.weight norm.weight norm.bias norm.running_mean norm.running_var norm.num_batches_tracked",
    ),
    "a skip connection": (
        model(lambda m, h: h[:, :3] + m.out(m.fc(h).relu()), out=dense(6, 3), fc=dense()),
        "out.weight",
    ),
    "an adapter": (
        model(lambda m, h: m.out(h) + m.b(m.a(h)), out=dense(6, 3).requires_grad_(False), a=dense(6, 2), b=dense(2, 3)),
        "out.weight a.weight b.weight",
    ),
    "two branches": (model(in_parts, a=dense(6, 2), b=dense(6, 1)), "a.weight b.weight"),
    "a bare weight": (model(lambda m, h: h @ functional.normalize(m.w).T, w=nn.Parameter(torch.randn(3, 6))), "w"),
    "weight norm": (
        model(lambda m, h: m.out(h), out=parametrizations.weight_norm(dense(6, 3))),
        "out.parametrizations.weight.original0 out.parametrizations.weight.original1",
    ),
}


def roles(given):
    return tiny.start(given).context.architecture.roles


@pytest.mark.parametrize("kind", HEADS)
def test_the_head_is_what_computes_the_output(kind):
    build, head = HEADS[kind]
    assert roles(options(build, FEDPER)).head == set(head.split())


def test_the_run_names_its_head_and_trains_as_if_it_had_been_named():
    assert tiny.start(options(norm_last, FEDPER)).head == "fc2"
    found, named = (fedloom.simulate(options(norm_last, FEDPER | each)) for each in ({}, {"model.head": ["fc2"]}))
    assert found.history.equals(named.history)


def test_finding_the_head_leaves_the_model_as_it_was():
    def forward(m, hidden):
        m.out.weight.data.mul_(0.5)
        return m.out(hidden)

    build = model(forward, out=dense(6, 3))
    before = build().out.weight.clone()
    tiny.start(options(build, FEDPER))
    assert torch.equal(build().out.weight, before)
    assert build().out.training


@pytest.mark.parametrize("client", ["FedPer", "FedRep", "LGFedAvg"])
def test_a_method_that_parts_the_head_from_the_body_refuses_a_frozen_one(client):
    with pytest.raises(fedloom.InputError, match="the head, fc2, is frozen"):
        tiny.start(options(norm_last, {"client": client, "model.frozen": ["fc2"]}))


def test_a_checkpoint_that_names_no_head_goes_on_with_the_last_declared_layer(tmp_path):
    as_it_was = options(norm_last, FEDPER | {"model.head": ["norm"]})
    store = Store(str(tmp_path))
    run = tiny.start(as_it_was, folder=store)
    tiny.run_rounds(run)
    run.state.head = None
    Checkpoints(store).save(run)
    resumed = tiny.start(options(norm_last, FEDPER), folder=store, saved=Checkpoints(store).latest())
    assert resumed.head == "norm"
    assert finish(resumed).weights_sha256 == fedloom.simulate(as_it_was).weights_sha256


def features(module, inputs, *head):
    from fedloom.training.features import outputs_and_features

    return outputs_and_features(module, inputs, head)[1]


class Text(nn.Module):
    """Runs its head, which is tied to its table, at each position. `pool(logits, mask)` makes its output."""

    def __init__(self, pool):
        super().__init__()
        self.table = nn.Embedding(7, 5)
        self.out = nn.Linear(5, 7, bias=False)
        self.out.weight = self.table.weight
        self.pool = pool

    def forward(self, input_ids, attention_mask):
        return self.pool(self.out(self.table(input_ids).tanh()), attention_mask)


@pytest.mark.parametrize(
    ("pool", "wanted"),
    [
        (lambda logits, mask: logits[torch.arange(len(mask)), mask.sum(1) - 1], lambda row: row[-1]),
        (lambda logits, mask: logits[:, 0], lambda row: row[0]),
        (lambda logits, mask: (logits * mask[..., None]).sum(1), lambda row: row.mean(0)),
        (lambda logits, mask: logits, lambda row: row.mean(0)),
    ],
)
def test_features_of_text_leave_out_the_padding(pool, wanted):
    module = Text(pool)
    ids = torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0]])
    found = features(module, {"input_ids": ids, "attention_mask": (ids > 0).long()}, "table.weight")
    torch.testing.assert_close(found, torch.stack([wanted(module.table(row[row > 0]).tanh()) for row in ids]))
    found.sum().backward()
    assert not module.table.weight.grad[0].any()


def test_features_of_a_convolutional_head():
    images = torch.randn(2, 4, 3, 3)
    at_each_pixel = nn.Sequential(nn.Conv2d(4, 5, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    torch.testing.assert_close(features(at_each_pixel, images, "0.weight"), images.mean((2, 3)))
    at_once = nn.Sequential(nn.Conv2d(4, 5, 3, bias=False), nn.Flatten())
    assert torch.equal(features(at_once, images, "0.weight"), images.flatten(1))


def test_features_of_a_head_of_several_layers_are_the_first_ones_input():
    module = nn.Sequential(dense(4), nn.ReLU(), dense(), nn.ReLU(), dense(6, 3))
    x = torch.randn(2, 4)
    assert torch.equal(features(module, x, "2.weight", "4.weight"), module[:2](x))


class Measuring(fedloom.Client):
    def train(self, task):
        inputs, _ = next(task.rows(3))
        rows, width = task.features(task.model(task.weights), inputs)[1].shape
        task.report(rows=rows, width=width, head=task.head == {"tokens.weight"})
        return task.fit(task.weights, steps=1)


def test_the_built_in_gpt_has_its_table_as_its_head(tmp_path):
    (file := tmp_path / "a.txt").write_text("the cat is here " * 20)
    overrides = {
        "data": {"source": {"type": "text", "path": file, "context_length": 8}, "partition": {"clients": 2}},
        "model": "gpt",
        "client": {"type": "python", "factory": f"{__name__}:Measuring"},
        "stop.rounds": 1,
    }
    row = fedloom.simulate(tiny.experiment(overrides)).history.iloc[-1]
    assert (row["client_rows"], row["client_width"], row["client_head"]) == (3, 48, 1)
