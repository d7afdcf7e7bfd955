"""The home's MLflow database, after all that can happen to a home."""

import contextlib
import shutil
import sqlite3
import sys
from pathlib import Path

import pytest
import sqlalchemy
from alembic import command
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base

from fedloom.core.errors import InputError
from fedloom.runtime.addresses import home_database, tracking_uri
from fedloom.runtime.mlflow.client import attach_files, call_mlflow, experiment_id, open_tracking
from fedloom.runtime.mlflow.tracker import Tracker


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLOOM_HOME", str(home := tmp_path / "home"))
    home.mkdir()
    return home


@pytest.fixture(scope="module")
def made_database(mlflow, fedloom_home, tmp_path_factory):
    """MLflow's tables take seconds to make, so tests start from a copy of the session's."""
    file = tmp_path_factory.mktemp("made") / "mlflow.db"
    execute(fedloom_home / "mlflow.db", f"VACUUM INTO '{file}'")
    return file


def run_with_a_file(uri, experiment="with a file"):
    tracker = Tracker.create(uri, experiment, None, {}, {})
    attach_files(uri, tracker.run_id, {"note.txt": b"kept"})
    tracker.end("finished", "")
    return tracker.run_id


def artifact_folder(uri, run_id):
    return Path(open_tracking(uri).get_run(run_id).info.artifact_uri)


def execute(file, statement):
    with contextlib.closing(sqlite3.connect(file)) as database, database:
        return database.execute(statement).fetchall()


def test_tables_that_an_interrupted_first_start_left_half_made_are_made_again(home):
    engine = sqlalchemy.create_engine(home_database())
    Base.metadata.create_all(engine)
    command.upgrade(_get_alembic_config(home_database()), "+1")
    execute(home / "mlflow.db", "DELETE FROM alembic_version")  # The migration has run, but is not on record.
    (home / "mlflow.draft").write_text("what a later attempt left")
    assert (artifact_folder(home_database(), run_with_a_file(home_database())) / "note.txt").is_file()
    assert not list(home.glob("*.draft*"))


def test_a_database_of_an_earlier_mlflow_is_backed_up_and_migrated(home, made_database, caplog):
    file = shutil.copy(made_database, home)
    execute(file, "UPDATE experiments SET name = 'mine' WHERE experiment_id = 0")
    command.downgrade(_get_alembic_config(home_database()), "-1")
    [(earlier,)] = execute(file, "SELECT * FROM alembic_version")

    assert open_tracking(home_database()).get_experiment("0").name == "mine"
    assert execute(home / f"mlflow.{earlier}.backup", "SELECT * FROM alembic_version") == [(earlier,)]
    assert f"Its backup is mlflow.{earlier}.backup" in caplog.text


def test_a_database_of_a_later_mlflow_is_refused_and_left_as_it_is(home, made_database):
    execute(file := Path(shutil.copy(made_database, home)), "UPDATE alembic_version SET version_num = 'future'")
    before = file.read_bytes()
    with pytest.raises(InputError, match=r"written by a later MLflow .* Upgrade MLflow"):
        open_tracking(home_database())
    assert file.read_bytes() == before


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_a_home_that_is_moved_or_copied_uses_its_own_artifacts(home, made_database, monkeypatch, transfer):
    shutil.copy(made_database, home)
    before = run_with_a_file(home_database())
    monkeypatch.setenv("FEDLOOM_HOME", str(new := transfer(home, home.with_name("new"))))
    left = set(home.rglob("*"))

    for run_id in before, run_with_a_file(home_database()), run_with_a_file(home_database(), "Default"):
        assert (folder := artifact_folder(home_database(), run_id)).is_relative_to(new)
        assert (folder / "note.txt").read_text() == "kept"
    assert set(home.rglob("*")) == left


def test_a_database_that_is_copied_without_its_artifacts_still_finds_them(home, made_database, monkeypatch, tmp_path):
    shutil.copy(made_database, home)
    run_id = run_with_a_file(home_database())
    shutil.copy(home / "mlflow.db", tmp_path)
    monkeypatch.setenv("FEDLOOM_HOME", str(tmp_path))
    assert artifact_folder(home_database(), run_id).is_relative_to(home)


def test_a_shared_sqlite_file_gets_its_artifacts_beside_it(home, made_database, tmp_path):
    uri = f"sqlite:///{shutil.copy(made_database, tmp_path)}"
    assert artifact_folder(uri, run_with_a_file(uri)).is_relative_to(tmp_path / "artifacts")


@pytest.fixture
def shared(mlflow, monkeypatch):
    """The address of a database server, behind which the session's database stands."""
    monkeypatch.setattr("fedloom.runtime.mlflow.client.open_tracking", lambda uri: mlflow)
    return "postgresql://me:hunter2@127.0.0.1/mlflow"


def test_a_database_server_needs_a_shared_place_for_artifacts(mlflow, shared, monkeypatch, tmp_path):
    with pytest.raises(InputError, match=r"postgresql://127.0.0.1/mlflow .* Set MLFLOW_DEFAULT_ARTIFACT_ROOT"):
        experiment_id(shared, "shared")
    assert mlflow.get_experiment_by_name("shared") is None
    monkeypatch.setenv("MLFLOW_DEFAULT_ARTIFACT_ROOT", str(tmp_path / "new"))
    assert mlflow.get_experiment(experiment_id(shared, "shared")).artifact_location == str(tmp_path / "new")
    monkeypatch.delenv("MLFLOW_DEFAULT_ARTIFACT_ROOT")
    assert experiment_id(shared, "shared")


def test_a_shared_experiment_adds_to_this_home_only_if_told_to(mlflow, shared, monkeypatch, fedloom_home):
    made = mlflow.create_experiment("in this home", str(fedloom_home / "artifacts"))
    with pytest.raises(InputError, match="in this machine's home"):
        experiment_id(shared, "in this home")
    monkeypatch.setenv("MLFLOW_DEFAULT_ARTIFACT_ROOT", str(fedloom_home / "artifacts"))
    assert experiment_id(shared, "in this home") == made


@pytest.mark.parametrize("uri", ["postgresql://127.0.0.1/mlflow", "http://127.0.0.1:1"])
def test_artifacts_in_a_folder_of_another_machine_are_refused(mlflow, shared, tmp_path, uri):
    name = f"elsewhere, by {uri[:4]}"
    mlflow.create_experiment(name, (tmp_path / "theirs/artifacts/7").as_uri())
    with pytest.raises(InputError, match="theirs/artifacts/7, which this machine lacks"):
        experiment_id(uri, name)


def test_artifacts_on_s3_name_the_package_that_they_need(mlflow, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    call_mlflow(mlflow.tracking_uri, lambda client: client.create_experiment("on s3", "s3://bucket/artifacts"))
    with pytest.raises(InputError, match=r"Install boto3==\d"):
        run_with_a_file(mlflow.tracking_uri, "on s3")


@pytest.mark.parametrize("uri", ["file://{}/mlruns", "file:mlruns", "./mlruns", "{}/mlruns", "sqlite:///{}/notes.txt"])
def test_a_tracking_uri_that_mlflow_cannot_use_is_named(home, monkeypatch, tmp_path, uri):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("not a database, " * 20)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(tmp_path))
    with pytest.raises(InputError, match=r"^Cannot open MLflow at .* Set MLFLOW_TRACKING_URI to a server"):
        open_tracking(tracking_uri())
