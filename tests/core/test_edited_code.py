"""The code that runs is the code that was hashed, however it was imported and whatever it read."""

import importlib
import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import fedloom
from fedloom.core import user_code
from fedloom.runtime.run_code import RunCode
from fedloom.sweeps.cells import identity
from tests import tiny

pytest_plugins = ["tests.lab"]

READERS = {
    "in the factory": "def width(): return json.loads(Path(HERE, 'cfg.json').read_text())",
    "at import": "WIDTH = json.loads(Path(HERE, 'cfg.json').read_text())\ndef width(): return WIDTH",
    "once": "@functools.cache\ndef width(): return json.loads(Path(HERE, 'cfg.json').read_text())",
}
READING = """
import functools, json
from pathlib import Path
from torch import nn
{}
def build(spec): return nn.Sequential(nn.Linear(4, width()), nn.Linear(width(), spec.outputs))
"""


def options(lab):
    return tiny.experiment({"model": lab.option("models:build"), "stop.rounds": 1})


def width(experiment):
    return len(next(iter(fedloom.simulate(experiment).weights.values())))


def read(lab):
    return set(user_code.files_read([f"{lab.name}.models:build"]))


def test_a_cell_is_known_by_the_modules_that_its_package_imports_and_by_no_others(lab):
    before = identity(options(lab), "data")
    lab.edit("plots.py", "red", "blue")
    assert identity(options(lab), "data") == before
    lab.edit("layers.py", "Tanh", "ReLU")
    assert identity(options(lab), "data") != before


def test_a_file_is_known_by_the_package_that_it_imports(lab, tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study/net.py").write_text(f"from {lab.name}.models import build")
    experiment = tiny.experiment({"model": {"type": "python", "factory": f"{tmp_path}/study/net.py:build"}})
    before = identity(experiment, "data")
    assert width(experiment) == 5
    lab.edit("layers.py", "5", "6")
    assert identity(experiment, "data") != before
    assert width(experiment) == 6


def test_a_package_that_was_installed_from_a_folder_is_the_users(lab, tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    (site / "lab-1.dist-info").mkdir(parents=True)
    lab.folder = lab.folder.rename(site / lab.name)
    (site / "lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1")
    (site / "lab-1.dist-info/RECORD").write_text(f"{lab.name}/models.py,,")
    (site / "lab-1.dist-info/direct_url.json").write_text('{"url": "file:///lab", "dir_info": {}}')
    monkeypatch.syspath_prepend(site)
    before = identity(options(lab), "data")
    lab.edit("layers.py", "5", "6")
    assert identity(options(lab), "data") != before


def test_an_edit_between_two_runs_of_one_process_is_what_runs(lab):
    assert width(options(lab)) == 5
    lab.edit("layers.py", "5", "6")
    assert width(options(lab)) == 6


def test_a_module_that_the_program_imported_before_an_edit_is_refused_until_it_is_reloaded(lab):
    lab.edit("models.py", "import layers", f"import layers\nfrom {lab.name}.layers import block")
    models = importlib.import_module(f"{lab.name}.models")
    lab.edit("layers.py", "5", "6")
    with pytest.raises(fedloom.InputError, match=rf"imported {lab.name}.layers, {lab.name}.models before a change"):
        width(options(lab))
    importlib.reload(models.layers)
    importlib.reload(models)
    assert width(options(lab)) == 6
    assert sys.modules[models.__name__] is models


def test_a_module_that_was_written_just_before_its_import_may_draw_at_random(lab):
    lab.edit("layers.py", "WIDTH = 5", "import random\nWIDTH = 5\nDRAWN = random.random()")
    lab.edit("layers.py", "    return", "    assert DRAWN < 1\n    return")
    importlib.import_module(f"{lab.name}.models")
    assert width(options(lab)) == 5
    lab.edit("layers.py", "Tanh", "ReLU")
    with pytest.raises(fedloom.InputError, match="before a change"):
        width(options(lab))


def test_a_neighbour_is_not_mistaken_for_the_programs_module_of_that_name(lab, tmp_path):
    importlib.import_module(f"{lab.name}.layers")
    other = tmp_path / "study" / lab.name
    other.mkdir(parents=True)
    (other / "__init__.py").write_text("")
    (other / "layers.py").write_text("WIDTH = 9")
    (tmp_path / "study/net.py").write_text(f"from {lab.name} import layers\ndef make(): return layers.WIDTH")
    assert user_code.call(f"{tmp_path}/study/net.py:make") == 9
    assert importlib.import_module(f"{lab.name}.layers").WIDTH == 5


def test_a_module_that_is_imported_by_a_computed_name_counts_and_is_imported_anew(lab):
    lab.edit("models.py", f"from {lab.name} import layers", "import importlib")
    lab.edit("models.py", "    return", "    layers = importlib.import_module(__package__ + '.layers')\n    return")
    assert width(options(lab)) == 5
    assert read(lab) == {str(lab.folder / "layers.py")}
    lab.edit("layers.py", "5", "6")
    assert width(options(lab)) == 6


@pytest.mark.parametrize("reader", READERS)
def test_a_file_that_the_code_reads_counts_and_is_read_anew(lab, reader):
    lab.write({"models.py": READING.format(READERS[reader]), "cfg.json": "5"})
    for expected in (5, 5, 6):
        lab.write({"cfg.json": str(expected)})
        assert width(options(lab)) == expected
        assert read(lab) == {str(lab.folder / "cfg.json")}


def test_a_file_counts_that_a_module_read_as_the_program_imported_it(lab):
    lab.write({"models.py": READING.format(READERS["at import"]), "cfg.json": "5"})
    importlib.import_module(f"{lab.name}.models")
    assert width(options(lab)) == 5
    assert read(lab) == {str(lab.folder / "cfg.json")}
    lab.write({"cfg.json": "6"})
    with pytest.raises(fedloom.InputError, match="or to a file that it reads"):
        width(options(lab))


@pytest.mark.parametrize("is_there", ["os.path.exists(file)", "os.path.isfile(file)", "file.exists()", "opens(file)"])
def test_a_file_that_the_code_looked_for_in_vain_counts_once_it_is_there(lab, is_there):
    reader = f"""
import contextlib, os
def opens(file):
    with contextlib.suppress(FileNotFoundError):
        return file.read_text()
def width():
    file = Path(HERE, 'override.json')
    return 6 if {is_there} else 5
"""
    lab.write({"models.py": READING.format(reader)})
    assert width(options(lab)) == 5
    code = RunCode.of(options(lab))
    assert code.changed_reads() == []
    lab.write({"override.json": "{}"})
    assert code.changed_reads() == [str(lab.folder / "override.json")]
    assert width(options(lab)) == 6


def test_a_live_function_reads_its_file_anew(lab):
    lab.write({"models.py": READING.format(READERS["once"]), "cfg.json": "5"})
    experiment = tiny.experiment({"model": importlib.import_module(f"{lab.name}.models").build, "stop.rounds": 1})
    assert width(experiment) == 5
    lab.write({"cfg.json": "6"})
    assert width(experiment) == 6
    assert set(user_code.files_read([experiment.model.factory])) == {str(lab.folder / "cfg.json")}


def test_what_compiled_code_reads_counts_and_what_the_code_writes_does_not(lab):
    safetensors.torch.save_file({"width": torch.tensor(7)}, lab.folder / "start.safetensors")
    reader = """
import safetensors.torch, warnings
def width():
    with Path(HERE, 'log.txt').open('a') as log:
        log.write('built')
    Path(HERE, 'log.txt').read_text()
    warnings.formatwarning('shows a line', UserWarning, __file__, 2)
    return int(safetensors.torch.load_file(HERE + '/start.safetensors')['width'])
"""
    lab.write({"models.py": READING.format(reader)})
    assert width(options(lab)) == 7
    assert read(lab) == {str(lab.folder / "start.safetensors")}


def test_a_copy_runs_in_place_of_the_files_and_leaves_the_edited_modules_behind(lab):
    copy = user_code.copy_of(options(lab).references())
    lab.edit("layers.py", "5", "6")
    edited = importlib.import_module(f"{lab.name}.models")
    with user_code.pinned(copy):
        assert width(options(lab)) == 5
    assert importlib.import_module(f"{lab.name}.models") is edited
    assert width(options(lab)) == 6


@pytest.mark.system
def test_a_worker_runs_the_drivers_version_whatever_it_has_imported(lab):
    lab.write({"answers.py": "def answer():\n    from LAB import layers\n    return layers.WIDTH"})
    reference = f"{lab.name}.answers:answer"
    packed = []
    for old, new in [("5", "6"), ("6", "7")]:
        lab.edit("layers.py", old, new)
        packed.append(user_code.pack(user_code.load(reference), [reference]).hex())
    script = "import json, pickle, sys; print([pickle.loads(bytes.fromhex(each))() for each in json.load(sys.stdin)])"
    done = subprocess.run([sys.executable, "-c", script], input=json.dumps(packed), capture_output=True, text=True)
    assert done.stdout == "[6, 7]\n", done.stderr
