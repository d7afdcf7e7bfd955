"""safetensors files whose tables pass through memory a piece at a time."""

import json
import struct
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import safetensors.torch
import torch

from fedloom.core.errors import InputError
from fedloom.core.numeric import Array
from fedloom.model_stores.tables import EmbeddingTable
from fedloom.training.initial import local_weights_file
from fedloom.training.layout import TensorHash


def write_weights(
    file: Path, dense: Mapping[str, torch.Tensor], tables: Mapping[EmbeddingTable, Iterable[Array]]
) -> str:
    """Write the dense tensors, then each table from its pieces. Returns the hash of them all."""
    packed = safetensors.torch.save(dict(dense))
    (length,) = struct.unpack_from("<Q", packed)
    header = json.loads(packed[8 : 8 + length])
    body = memoryview(packed)[8 + length :]
    by_name = {table.parameter: table for table in tables}
    end = len(body)
    for name, table in sorted(by_name.items()):
        start = end
        end += 4 * table.rows * table.width
        header[name] = {"dtype": "F32", "shape": [table.rows, table.width], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    digest = TensorHash()
    with file.open("wb") as out:
        out.writelines([struct.pack("<Q", len(text)), text, body])
        for name in sorted(header):
            if name in dense:
                digest.add(name, dense[name])
                continue
            digest.begin(name, torch.float32, header[name]["shape"])
            for piece in tables[by_name[name]]:
                digest.extend(piece)
                out.write(piece.data)
    return digest.hexdigest()


def read_dense(location: str, tables: Collection[EmbeddingTable]) -> dict[str, torch.Tensor]:
    """All of a `model.init` file but the tables, whose shapes are only checked."""
    with local_weights_file(location) as path, safetensors.safe_open(path, "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        for table in tables:
            if shapes.pop(table.parameter, None) != [table.rows, table.width]:
                raise InputError(
                    f"model.init: {location} does not fit the model. "
                    f"It needs a {table.parameter} of shape {(table.rows, table.width)}."
                )
        return {name: file.get_tensor(name) for name in shapes}


def read_rows(path: Path, name: str, rows: range) -> Array:
    # Opened anew each time, or the pages read so far would stay mapped.
    with safetensors.safe_open(path, "pt") as file:
        return file.get_slice(name)[rows.start : rows.stop].float().numpy().copy()  # type: ignore[no-any-return]
