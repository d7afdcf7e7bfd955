"""LoRA: Hu et al. 2022, "LoRA: Low-Rank Adaptation of Large Language Models".

W ← W + (α / r) B A,    where W is frozen, A starts at random and B at zero
"""

from typing import Any

from torch import nn

from fedloom.core.errors import InputError, suggestion
from fedloom.training.model_options import Lora


def lora_config(network: Any, lora: Lora) -> Any:
    """peft's description of the adapter. Raises InputError if a target matches no layer."""
    import peft
    from transformers.pytorch_utils import Conv1D

    body = {*network.base_model.modules()} - {network.get_output_embeddings()}
    layers = {
        name: part
        for name, part in network.named_modules()
        if part in body and isinstance(part, nn.Linear | Conv1D | nn.Conv2d) and getattr(part, "groups", 1) == 1
    }

    def matches(target: str) -> list[str]:
        return [name for name in layers if f".{name}".endswith(f".{target}")]

    for target in lora.targets:
        if not matches(target):
            known = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise InputError(
                f"model.lora.targets: no dense or convolutional layer below the head is called '{target}'. "
                f"{suggestion(target, known)}"
            )
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(network.config.model_type, [])
    dense = [name for name, part in layers.items() if not isinstance(part, nn.Conv2d)]
    named = [name for target in lora.targets or usual for name in matches(target)]
    targets = named or dense or list(layers)
    return peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=targets,
        fan_in_fan_out=isinstance(layers[targets[0]], Conv1D),
    )
