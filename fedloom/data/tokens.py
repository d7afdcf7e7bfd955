"""Text as token ids, by character or by a Hugging Face tokenizer."""

from typing import Any, Protocol

import numpy as np

from fedloom.data.alphabet import Alphabet
from fedloom.numeric import Array


class Tokenizer(Protocol):
    size: int

    def encode(self, text: str) -> Array: ...

    def notes(self) -> list[str]: ...


def tokenizer_of(preprocessing: dict[str, Any]) -> Tokenizer:
    if "alphabet" in preprocessing:
        return Alphabet(preprocessing["alphabet"])
    return _HuggingFace(preprocessing["tokenizer"])


class _HuggingFace:
    def __init__(self, definition: str) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        # Some are saved with a length at which they would cut or pad every text.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size = max(self._tokenizer.get_vocab().values()) + 1

    def encode(self, text: str) -> Array:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int32)

    def notes(self) -> list[str]:
        return []
