"""A researcher's own package, which Python can import as it would an editable one, and which tests edit."""

import sys
import uuid
from pathlib import Path

import pytest

LAYERS = """
from torch import nn

WIDTH = 5

def block(inputs):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.Tanh())
"""
MODELS = """
from torch import nn
from LAB import layers

def build(spec):
    return nn.Sequential(layers.block(spec.input_shape[0]), nn.Linear(layers.WIDTH, spec.outputs))
"""


class Lab:
    def __init__(self, folder):
        self.name = f"lab_{uuid.uuid4().hex[:8]}"
        self.folder = Path(folder, self.name)
        self.folder.mkdir()
        self.write({"__init__.py": "", "layers.py": LAYERS, "models.py": MODELS, "plots.py": "COLOUR = 'red'"})

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).write_text(text.replace("LAB", self.name).replace("HERE", repr(str(self.folder))))

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def option(self, reference):
        return {"type": "python", "factory": f"{self.name}.{reference}"}

    def forget(self):
        """As in a new process."""
        for name in [name for name in sys.modules if name.startswith(self.name)]:
            del sys.modules[name]


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    made = Lab(tmp_path)
    yield made
    made.forget()
