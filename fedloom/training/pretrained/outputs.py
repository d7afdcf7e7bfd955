"""What a run of a pretrained model leaves for its user: an adapter, sample texts, and a module that takes raw input."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.core.numeric import Array
from fedloom.data.ragged import IGNORED, padded_ids
from fedloom.data.shards import Shards
from fedloom.training.isolation import isolated
from fedloom.training.pretrained.module import Pretrained
from fedloom.training.pretrained.text import TextEncoder, Texts

_SAMPLES = 4
_NEW_TOKENS = 48


def write_outputs(module: Pretrained, shards: Shards, folder: Path) -> None:
    """Write `adapter/`, unless everything was trained, and for a language model `generations.csv`."""
    with isolated(module.network.device):
        if not module.options.trains_all:
            module.save_pretrained(folder / "adapter")
        if module.head == "CausalLM":
            with (folder / "generations.csv").open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("prompt", "reference", "generated"), *_samples(module.eval(), shards)])


def _samples(module: Pretrained, shards: Shards) -> list[tuple[str, str, str]]:
    """What the model writes for a few held-out rows. In plain text, a row's first half is its prompt."""

    def decoded(ids: Array) -> str:
        return str(module.repository.tokenizer().decode(ids[ids != IGNORED], skip_special_tokens=True))

    split = next(each for each in (shards.test, shards.validation, shards.train) if len(each))
    samples = []
    for row in np.unique(np.linspace(0, len(split) - 1, _SAMPLES).astype(int)):
        x = split.x[row]
        y = split.y[row]
        last = np.count_nonzero(y == IGNORED) if shards.preprocessing["type"] == "instructions" else len(x) // 2
        prompt = decoded(x[: last + 1])
        reference = decoded(y[last:])
        samples.append((prompt, reference, module.continuation(x[: last + 1], _NEW_TOKENS)))
    return samples


def add_text_methods(module: nn.Module, encoder: TextEncoder | None) -> None:
    """Give a loaded module `preprocess` if its rows were text, and `generate` if it is a pretrained language model."""

    def preprocess(raw: Texts) -> Mapping[str, Tensor]:
        assert encoder
        return {name: torch.tensor(each) for name, each in padded_ids(encoder.encode(raw)).items()}

    def generate(prompts: Texts, max_new_tokens: int = 64, **options: Any) -> str | list[str]:
        assert isinstance(module, Pretrained)
        prompt_encoder = encoder or TextEncoder(module.repository, module.spec.input_shape[0])
        rows = prompt_encoder.encode_prompts(prompts)
        texts = [module.continuation(row, max_new_tokens, **options) for row in rows]
        if encoder:  # A response's first token may hold the space that ends its prompt.
            texts = [text.removeprefix(" ") for text in texts]
        return texts[0] if isinstance(prompts, str | Mapping) else texts

    if encoder:
        vars(module)["preprocess"] = preprocess
    if isinstance(module, Pretrained) and module.head == "CausalLM":
        vars(module)["generate"] = generate
