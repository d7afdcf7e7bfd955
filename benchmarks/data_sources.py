"""How well each data type's example learns on real files, and how reading scales with their size.

    python benchmarks/data_sources.py learning DATA_FOLDER [EXAMPLE ...]
    python benchmarks/data_sources.py scaling [FORM ...]

docs/development.md says what the data folder holds.
"""

import argparse
import json
import multiprocessing
import pickle
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import openpyxl
import pandas as pd
import torch
from PIL import Image

import fedloom
from fedloom.data.huggingface.hub import import_datasets
from fedloom.data.options import DataOptions
from fedloom.data.preparation import prepare
from fedloom.data.shards import Shards
from fedloom.data.sources import reader_of
from fedloom.options.loading import load_experiment
from fedloom.storage.store import Store

EXAMPLES = Path(__file__).parent.parent / "examples"
FILES = {
    "femnist": {"path": "leaf_femnist"},
    "leaf-synthetic": {"path": "leaf_synthetic"},
    "shakespeare": {"path": "shakespeare"},
    "titanic": {"path": "titanic/titanic_train.csv"},
    "heart-disease": {"path": "heart_disease"},
    "flowers": {"path": "flowers"},
    "wikitext": {"path": "wikitext2/wiki.valid.tokens", "test_path": "wikitext2/wiki.test.tokens"},
}
SEEDS = {"titanic": 5, "heart-disease": 5, "flowers": 5}


def example(name: str, data: Path, overrides: dict[str, Any]) -> fedloom.Experiment:
    """The example, reading its files from the data folder."""
    paths = {f"data.source.{option}": str(data / path) for option, path in FILES[name].items()}
    return load_experiment(EXAMPLES / f"{name}.yaml", paths | overrides)


def baseline(shards: Shards) -> float:
    """The commonest class's share of the test rows, or the best add-k unigram model's perplexity."""
    if shards.spec.task == "classification":
        return float(np.bincount(shards.test.y).max() / len(shards.test))
    counts = np.bincount(shards.train.y.ravel(), minlength=shards.spec.outputs)
    smoothed = (counts + k for k in (0.01, 0.03, 0.1, 0.3, 1))
    return min(float(np.exp(-np.log(each / each.sum())[shards.test.y].mean())) for each in smoothed)


def learning(data: Path, names: list[str]) -> None:
    for name in names or FILES:
        started = time.process_time()
        scores = []
        baselines = []
        for seed in range(SEEDS.get(name, 1)):
            options = example(name, data, {"seed": seed})
            shards = prepare(options.data, seed, Store.at())
            metric = "test_perplexity" if shards.spec.task == "next_token" else "test_accuracy"
            scores.append(fedloom.simulate(options).history[metric].iloc[-1])
            baselines.append(baseline(shards))
        print(
            f"{name:15} {metric} {statistics.mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f}, "
            f"seeds: {len(scores)})  baseline {statistics.mean(baselines):.3f}  "
            f"{time.process_time() - started:.0f} CPU-s",
            flush=True,
        )


def write_leaf(folder: Path, scale: int, rng: np.random.Generator) -> dict[str, Any]:
    rows = {"x": rng.normal(size=(1000, 60)).tolist(), "y": rng.integers(5, size=1000).tolist()}
    user = json.dumps(rows)
    users = ",".join(f'"{number}": {user}' for number in range(20 * scale))
    (folder / "train.json").write_text(f'{{"user_data": {{{users}}}}}')
    return {"type": "leaf"}


def write_table(folder: Path, scale: int, rng: np.random.Generator) -> dict[str, Any]:
    header = ",".join([*(f"x{number}" for number in range(30)), "y\n"])
    rows = "".join("".join(f"{x:.6g}," for x in row) + f"{int(row[0] > 0)}\n" for row in rng.normal(size=(25_000, 30)))
    (folder / "table.csv").write_text(header + rows * scale)
    return {"type": "tabular", "output_column": "y"}


def write_images(folder: Path, scale: int, rng: np.random.Generator) -> dict[str, Any]:
    for number in range(300 * scale):
        (folder / str(number % 5)).mkdir(exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(120, 160, 3), dtype=np.uint8))
        image.save(folder / str(number % 5) / f"{number}.jpg")
    return {"type": "image", "height": 64, "width": 64}


def write_text(folder: Path, scale: int, rng: np.random.Generator) -> dict[str, Any]:
    letters = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz     \n", np.uint8)
    (folder / "text.txt").write_bytes(letters[rng.integers(32, size=10**7 * scale, dtype=np.uint8)].tobytes())
    return {"type": "text"}


def random_images(rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    return rng.integers(256, size=(rows, 32, 32, 3), dtype=np.uint8), rng.integers(10, size=rows)


def write_npz(folder: Path, scale: int, rng: np.random.Generator) -> dict[str, Any]:
    np.savez(folder / "a.npz", x=rng.normal(size=(10_000 * scale, 400)), y=rng.integers(10, size=10_000 * scale))
    return {"type": "npz"}


def write_hdf5(folder: Path, scale: int, rng: np.random.Generator) -> dict[str, Any]:
    with h5py.File(folder / "a.h5", "w") as file:
        for client in range(50 * scale):
            file[f"examples/{client}/pixels"] = rng.random((100, 28, 28), np.float32)
            file[f"examples/{client}/label"] = rng.integers(10, size=100)
    return {"type": "hdf5"}


def write_cifar(folder: Path, scale: int, rng: np.random.Generator) -> dict[str, Any]:
    for name in *(f"data_batch_{number}" for number in range(1, 6)), "test_batch":
        x, y = random_images(1000 * scale, rng)
        (folder / name).write_bytes(pickle.dumps({"data": x.reshape(len(x), -1), "labels": y.tolist()}))
    return {"type": "cifar10"}


def write_huggingface(folder: Path, scale: int, rng: np.random.Generator) -> dict[str, Any]:
    datasets = import_datasets()
    (x, y) = random_images(3000, rng)
    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_dict({"image": [Image.fromarray(each) for each in x], "label": y})
    datasets.concatenate_datasets([rows] * scale).save_to_disk(folder)
    return {"type": "huggingface"}


def write_json_lines(folder: Path, scale: int, rng: np.random.Generator) -> dict[str, Any]:
    frame = pd.DataFrame(rng.normal(size=(10_000, 30))).add_prefix("x").assign(y=rng.integers(2, size=10_000))
    (folder / "a.jsonl").write_text(frame.to_json(orient="records", lines=True) * scale)
    return {"type": "tabular", "output_column": "y"}


def write_excel(folder: Path, scale: int, rng: np.random.Generator) -> dict[str, Any]:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    sheet.append([*(f"x{number}" for number in range(30)), "y"])
    for row in rng.normal(size=(2000 * scale, 30)).tolist():
        sheet.append([*row, int(row[0] > 0)])
    workbook.save(folder / "a.xlsx")
    return {"type": "tabular", "output_column": "y"}


def write_image_table(folder: Path, scale: int, rng: np.random.Generator) -> dict[str, Any]:
    source = write_images(folder, scale, rng)
    rows = "".join(f"{file.stem},{file.parent.name}\n" for file in sorted(folder.rglob("*.jpg")))
    (folder / "labels.csv").write_text(f"file,label\n{rows}")
    return source | {"table_path": folder / "labels.csv"}


def write_torch_dataset(folder: Path, scale: int, rng: np.random.Generator) -> dict[str, Any]:
    return {"type": "python", "factory": f"{__file__}:made_on_demand", "args": {"rows": 5000 * scale}}


def made_on_demand(rows: int) -> fedloom.Data:
    class Noise(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return rows

        def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
            return torch.rand(1, 28, 28), index % 10

    return fedloom.Data(Noise())


WRITERS = {name.removeprefix("write_"): write for name, write in globals().items() if name.startswith("write_")}


def memory_mb(field: str) -> float:
    """From Linux: VmRSS is what the process holds, and VmHWM the most that it has held."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def measure(source: dict[str, Any], store: str) -> tuple[float, float, float]:
    """CPU seconds, growth of peak memory, and the size of the arrays. Run it in a fresh process."""
    data = DataOptions.model_validate({"source": source})
    # So that imports are not counted.
    reader_of(data.source)
    import_datasets()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = memory_mb("VmRSS")
    started = time.process_time()
    shards = prepare(data, 0, Store.at(store))
    seconds = time.process_time() - started
    peak = memory_mb("VmHWM") - before
    return seconds, peak, sum(split.x.nbytes + split.y.nbytes for split in (shards.train, shards.test)) / 2**20


def scaling(names: list[str]) -> None:
    for name in names or WRITERS:
        for scale in 1, 10:
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as store:
                source = WRITERS[name](Path(folder), scale, np.random.default_rng(0))
                source |= {} if source["type"] == "python" else {"path": folder}
                size = sum(file.stat().st_size for file in Path(folder).rglob("*")) / 2**20
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    seconds, peak, arrays = fresh.submit(measure, source, store).result()
            print(
                f"{name:14} ×{scale:<3} files {size:5.0f} MB  {seconds:6.2f} CPU-s  "
                f"arrays {arrays:4.0f} MB  peak memory +{peak:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("scaling").add_argument("forms", nargs="*", help=", ".join(WRITERS))
    learn = commands.add_parser("learning")
    learn.add_argument("data", type=Path)
    learn.add_argument("examples", nargs="*")
    arguments = parser.parse_args()
    if arguments.command == "scaling":
        scaling(arguments.forms)
    else:
        learning(arguments.data.resolve(), arguments.examples)
