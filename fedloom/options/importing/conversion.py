"""Recognising which tool's options a file holds, and converting them."""

import functools
import operator
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedloom.core.errors import InputError
from fedloom.options.experiment import Experiment
from fedloom.options.files import read_mapping, to_yaml
from fedloom.options.importing import disco, federer
from fedloom.options.importing.fields import FILL_IN, Fields
from fedloom.options.loading import validate
from fedloom.options.overrides import override
from fedloom.options.unused import drop_unused


@dataclass(frozen=True)
class Conversion:
    """Another tool's options, converted to fedloom's."""

    tool: str
    options: dict[str, Any]
    notes: list[str]
    """What was changed, guessed or left out."""

    def as_yaml(self) -> str:
        notes = [textwrap.fill(note, 100, initial_indent="# - ", subsequent_indent="#   ") for note in self.notes]
        return "\n".join([f"# Converted from {self.tool}'s options.", *notes, to_yaml(self.options)])


def convert_file(file: Path) -> Conversion:
    root = Fields(read_mapping(file))
    notes: list[str] = []
    try:
        fields = root.section("trainingInformation") if "trainingInformation" in root else root
        if "serverOptions" in fields:
            tool = "federer"
            options = federer.convert(fields, notes)
        elif "roundDuration" in fields or "dataType" in fields:
            tool = "DISCO"
            options = disco.convert(fields, notes)
        else:
            raise InputError("it has neither federer's serverOptions nor DISCO's roundDuration.")
        # With the placeholders filled in, the result must be valid.
        source = {"data.source.type": "mnist"} if options["data"]["source"]["type"] == FILL_IN else {}
        filled = override(Experiment, options, {"data.partition.clients": 10**6, **source})
        _, unused = drop_unused(validate(Experiment, filled), lambda name: True)
    except InputError as error:
        raise InputError(f"Cannot convert {file}: {error}") from None
    for name, reason in unused.items():
        *path, field = name.split(".")
        del functools.reduce(operator.getitem, path, options)[field]
        notes.append(f"{name} is left out: {reason}.")
    unread = list(root.unread())
    if unread:
        notes.append(f"Not carried over, as they have no meaning here: {', '.join(unread)}.")
    return Conversion(tool, {"name": file.stem, **options}, notes)
