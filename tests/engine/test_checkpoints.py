import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedloom
from fedloom.core.errors import DiskFull, InputError
from fedloom.engine.checkpoints import Checkpoints
from fedloom.storage.store import Store
from fedloom.training.layout import weights_sha256
from tests import tiny

ASYNCHRONOUS = {
    "strategy": {"type": "FedBuff", "concurrency": 4, "buffer_size": 2},
    "devices": {"delays": "lognormal", "dropout_rate": 0.2},
    "server.optimizer": "fedadam",
    "train": {"keep_state": True, "optimizer": {"momentum": 0.5}},
    "stop.rounds": 6,
}
PRIVATE = {"privacy": {"type": "example", "clipping_radius": 1.0, "noise_multiplier": 1.0}}


class Counting(fedloom.Strategy):
    schedule = fedloom.InRounds(1.0)

    def on_start(self, server):
        for client in range(server.clients):
            server.remember(client, uploads=np.zeros(()))

    def on_upload(self, server, upload):
        uploads = server.recall(upload.client)["uploads"] + 1
        server.remember(upload.client, uploads=uploads)
        server.add(upload, scale=1 / uploads)


@pytest.fixture
def folder(tmp_path):
    return Store(str(tmp_path))


@pytest.fixture(scope="module")
def options():
    return tiny.experiment(ASYNCHRONOUS)


def play(options, folder, until=None):
    """As the flow does, from the latest checkpoint, with one after every round."""
    checkpoints = Checkpoints(folder)
    run = tiny.start(options, folder=folder, saved=checkpoints.latest())
    while not run.ending and run.state.round != until:
        tiny.run_rounds(run)
        checkpoints.save(run)
    return run, checkpoints


def assert_ends_as_if_unbroken(options, folder):
    unbroken, (run, checkpoints) = fedloom.simulate(options), play(options, folder)
    assert weights_sha256(run.model_store.state_dict()) == unbroken.weights_sha256
    pd.testing.assert_frame_equal(checkpoints.history(), unbroken.history, check_exact=True)
    pd.testing.assert_frame_equal(pd.concat(checkpoints.parts("uploads"), ignore_index=True), unbroken.uploads)
    return unbroken


def needed(folder):
    manifests = [name for name in folder.sizes() if name.endswith("manifest.json")]
    return {*manifests, *(name for manifest in manifests for name in json.loads(folder.read(manifest))["files"])}


@pytest.mark.parametrize("privacy", [{}, PRIVATE], ids=["plain", "private"])
def test_resuming_with_uploads_in_flight_loses_no_state(folder, privacy):
    options = tiny.experiment(ASYNCHRONOUS | privacy)
    run, _ = play(options, folder, until=3)
    assert run.state.in_flight
    assert assert_ends_as_if_unbroken(options, folder).history["epsilon"].notna().all() == bool(privacy)


def test_what_on_start_remembers_does_not_replace_what_was_saved(folder):
    options = tiny.experiment({"strategy": {"type": "python", "factory": f"{__file__}:Counting"}})
    play(options, folder, until=2)
    assert_ends_as_if_unbroken(options, folder)


@pytest.mark.system
def test_a_failure_at_any_write_leaves_a_good_checkpoint_and_no_litter(options, tmp_path, monkeypatch):
    def fail_at(doomed, steps):
        def watched(operation):
            def call(store, *arguments):
                if next(steps) == doomed:
                    raise DiskFull(store.url)
                operation(store, *arguments)

            return call

        return watched

    for doomed in itertools.count():
        folder = Store(str(tmp_path / str(doomed)))
        run, checkpoints = play(options, folder, until=3)
        tiny.run_rounds(run)
        with monkeypatch.context() as patch:
            watched = fail_at(doomed, itertools.count())
            patch.setattr(Store, "write", watched(Store.write))
            patch.setattr(Store, "put_file", watched(Store.put_file))
            patch.setattr(Store, "remove", watched(Store.remove))
            try:
                checkpoints.save(run)
                break
            except DiskFull:
                pass
        assert Checkpoints(folder).latest().state.round in (3, 4)
        assert_ends_as_if_unbroken(options, folder)
        assert set(folder.sizes()) == needed(folder)
    assert doomed >= 7


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda file: file.write_bytes(file.read_bytes()[:-9]),
    ],
    ids=["lost", "torn"],
)
@pytest.mark.parametrize("name", ["manifest.json", "state.json", "state.safetensors", "tables/uploads", "clients"])
@pytest.mark.system
def test_a_damaged_checkpoint_gives_way_to_the_one_before(options, folder, name, damage):
    play(options, folder, until=2)
    before = folder.sizes()
    play(options, folder, until=3)
    damage(Path(folder.url, next(each for each in folder.sizes() if each not in before and name in each)))
    assert Checkpoints(folder).latest().state.round == 2
    assert_ends_as_if_unbroken(options, folder)


def test_a_flipped_bit_is_noticed_and_told(options, folder, caplog):
    play(options, folder, until=2)
    file = Path(folder.url, "checkpoints/000000002/state.safetensors")
    *rest, last = file.read_bytes()
    file.write_bytes(bytes([*rest, last ^ 1]))
    assert Checkpoints(folder).latest().state.round == 1
    assert "state.safetensors is missing or damaged" in caplog.text


def test_only_the_latest_two_are_kept_with_what_they_need(options, folder):
    play(options, folder)
    assert (folder / "checkpoints").names() == ["000000005", "000000006"]
    assert set(folder.sizes()) == needed(folder)


def test_a_process_that_was_taken_for_dead_spoils_nothing_of_its_successor(options, folder):
    stale, its_checkpoints = play(options, folder, until=1)
    tiny.run_rounds(stale)
    play(options, folder, until=5)
    its_checkpoints.save(stale)
    assert Checkpoints(folder).latest().state.round == 5
    assert_ends_as_if_unbroken(options, folder)


def test_a_later_format_is_refused_and_left_alone(options, folder):
    play(options, folder, until=1)
    folder.write("checkpoints/000000001/manifest.json", b'{"format": 999, "fedloom": "99.0"}')
    with pytest.raises(InputError, match=r"written by fedloom 99\.0\. Upgrade"):
        Checkpoints(folder).latest()


def test_pruning_leaves_just_what_saving_would_have(options, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Store, "remove", lambda store, name: True)  # As if killed each time.
        play(options, folder)
    folder.write("clients/spilled-after-the-last-checkpoint", b"1")
    checkpoints = Checkpoints(folder)
    checkpoints.latest()
    checkpoints.prune()
    assert (folder / "checkpoints").names() == ["000000005", "000000006"]
    assert set(folder.sizes()) == needed(folder)
    assert_ends_as_if_unbroken(options, folder)
