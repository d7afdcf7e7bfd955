"""Tokenizers, which turn text into ids: by character, or as a Hugging Face model does."""

import json
import string
from collections import Counter
from typing import Any

import numpy as np

from fedloom.core.errors import first_few, plural
from fedloom.core.numeric import Array

LEAF_ALPHABET = f"\n !\"&'(),-.{string.digits}:;>?{string.ascii_uppercase}[]{string.ascii_lowercase}}}"


class Alphabet:
    """A tokenizer with an id for each character, and one more for any character outside the alphabet."""

    def __init__(self, characters: str = LEAF_ALPHABET) -> None:
        self.characters = characters
        self.labels = [*characters, "unknown"]
        self.size = len(self.labels)
        self._unknown: Counter[str] = Counter()
        points = _code_points(characters)
        self._ids = np.full(points.max() + 2, len(characters), np.min_scalar_type(len(characters)))
        self._ids[points] = np.arange(len(characters))

    def encode(self, text: str) -> Array:
        points = _code_points(text)
        ids: Array = self._ids.take(points, mode="clip")
        self._unknown.update(map(chr, points[ids == len(self.characters)].tolist()))
        return ids

    def notes(self) -> list[str]:
        """A note on the characters outside the alphabet, in all the text encoded so far."""
        if not self._unknown:
            return []
        commonest = first_few(repr(character) for character, _ in self._unknown.most_common())
        return [f"{plural(self._unknown.total(), 'character')} outside the alphabet got a reserved id: {commonest}."]


def _code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


class HuggingFaceTokenizer:
    """A tokenizer that is made from the text of a tokenizer.json."""

    def __init__(self, definition: str) -> None:
        import tokenizers

        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(_in_version_1(definition))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(str(error)) from None
        # Some are saved with a length at which they would cut or pad every text.
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.size = max(self._tokenizer.get_vocab().values()) + 1

    def encode(self, text: str) -> Array:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int32)

    def notes(self) -> list[str]:
        return []


def _in_version_1(definition: str) -> str:
    """A tokenizer.json in version 1 that encodes as this one does.

    transformers pins a release of the tokenizers library that cannot read version 2.
    """
    tree = json.loads(definition)
    if tree.get("version") != "2.0":
        return definition

    def older(step: Any) -> Any:
        if isinstance(step, list):
            return list(map(older, step))
        if not isinstance(step, dict):
            return step
        if isinstance(step.get("Regex"), dict):
            return {"Regex": step["Regex"]["pattern"]}
        defaults = {"behavior": "Isolated", "invert": False} if step.get("type") == "Split" else {}
        return defaults | {name: older(value) for name, value in step.items()}

    # Version 2 has the marking of spaces, and the mapping of bytes, outside its pre-tokenizer.
    steps = [older(tree["pre_tokenizer"])] if tree.get("pre_tokenizer") else []
    spaces = tree.pop("piece_normalizer", None)
    if spaces:
        if spaces["type"] != "Metaspace":
            raise ValueError(f"its piece_normalizer, {spaces['type']}, is unknown")
        marks = {"type": "Metaspace", "replacement": spaces["replacement"], "prepend_scheme": spaces["prepend"]}
        by_words = [{"type": "WhitespaceSplit"}] if spaces.get("whitespace_match") == "any_unicode" else []
        steps = [*by_words, marks | {"split": False}, *steps]
    if tree["model"].pop("byte_level", False):
        steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    kept = {"added_tokens": tree.get("added_tokens", []), "normalizer": older(tree.get("normalizer"))}
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    return json.dumps({"version": "1.0", **kept, "pre_tokenizer": pre_tokenizer, "model": tree["model"]})


Tokenizer = Alphabet | HuggingFaceTokenizer


def tokenizer_of(preprocessing: dict[str, Any]) -> Tokenizer:
    if "alphabet" in preprocessing:
        return Alphabet(preprocessing["alphabet"])
    return HuggingFaceTokenizer(preprocessing["tokenizer"])
