"""What can be checked of infra/ without a Docker engine or Kubernetes."""

import copy
import json
import os
import re
import shutil
import subprocess
import tomllib
from importlib import metadata

import dask
import jsonschema
import pytest
from ruamel.yaml import YAML

import fedloom
from fedloom.runtime.dask.executor import SETTINGS
from fedloom.sweeps.options import load_sweep
from fedloom.sweeps.plan import plan_of
from tests.infra.topology import COMPOSE, INFRA, SECRETS

PASSWORDS = {name: f"given-{name}" for name in SECRETS}
read_yaml = YAML(typ="safe").load
DASK_CLUSTER, NETWORK_POLICY = YAML(typ="safe").load_all(INFRA / "daskcluster.yaml")


def compose_config(passwords):
    if not (program := shutil.which("docker-compose")):
        pytest.skip("docker-compose is not on PATH")
    command = [program, "--file", INFRA / "compose.yaml", "--env-file", os.devnull, "config", "--format", "json"]
    return subprocess.run(command, env=passwords, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services():
    done = compose_config(PASSWORDS)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("missing", PASSWORDS)
def test_compose_has_no_password_of_its_own(missing):
    done = compose_config(PASSWORDS | {missing: ""})
    assert done.returncode != 0
    assert missing in done.stderr


def test_ports_are_published_on_loopback_only(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}


def test_every_server_has_a_health_check_and_comes_back(services):
    servers = [service for name, service in services.items() if name not in ("keys", "setup")]
    assert all(server["healthcheck"]["test"] and server["restart"] == "unless-stopped" for server in servers)


def test_what_compose_mounts_is_there(services):
    mounts = [mount for service in services.values() for mount in service.get("volumes", [])]
    sources = [INFRA / mount["source"] for mount in mounts if mount["type"] == "bind"]
    assert sources
    assert all(source.exists() for source in sources)


def test_the_image_is_given_all_that_the_package_is_built_from():
    root = INFRA.parent
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    linked = {link.resolve().name for link in (root / "fedloom").iterdir() if link.is_symlink()}
    included = set(re.findall(r"^!(.+)", (root / ".dockerignore").read_text(), re.M))
    named = {project["readme"], *project.get("license-files", [])}
    assert included >= {"constraints.txt", "pyproject.toml", "fedloom", *named, *linked}


def test_the_image_has_every_extra_that_a_user_may_need():
    project = tomllib.loads((INFRA.parent / "pyproject.toml").read_text())["project"]
    (extras,) = re.findall(r"/opt/fedloom\[(.+?)\]", (INFRA / "Dockerfile").read_text())
    assert set(extras.split(",")) == set(project["optional-dependencies"]) - {"dev"}


def test_whatever_uses_dask_is_given_its_key(services):
    for name in ("scheduler", "worker", "prefect-worker"):
        file = services[name]["environment"]["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"]
        assert file.rpartition("/")[0] in [mount["target"] for mount in services[name]["volumes"]]


def test_the_nightly_deployment_names_a_valid_sweep():
    (nightly,) = (each for each in read_yaml(INFRA / "prefect.yaml")["deployments"] if "schedules" in each)
    sweep = load_sweep(INFRA / "experiments" / nightly["parameters"]["file"])
    assert len(plan_of(sweep).settings) == 2
    assert sweep.schedule.cron == nightly["schedules"][0]["cron"]


def closed(schema):
    """Kubernetes drops or refuses a key that the schema does not know, where JSON Schema lets it pass."""
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return strict | {key: closed(inner) for key, inner in schema.items()}


@pytest.mark.system
def test_the_dask_cluster_fits_the_operators_schema():
    try:
        (file,) = (each for each in metadata.files("dask-kubernetes") if each.match("crds/daskcluster.yaml"))
    except metadata.PackageNotFoundError:
        pytest.skip("pip install --no-deps dask-kubernetes")
    definition = read_yaml(file.read_text())["spec"]
    manifest = copy.deepcopy(DASK_CLUSTER)
    (version,) = definition["versions"]
    assert manifest["apiVersion"] == f"{definition['group']}/{version['name']}"
    assert manifest["kind"] == definition["names"]["kind"]

    validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]["properties"]["spec"]))
    validator.validate(manifest["spec"])
    manifest["spec"]["worker"]["spec"]["containers"][0]["misspelt"] = 1
    assert not validator.is_valid(manifest["spec"])


def test_the_scheduler_of_compose_has_the_settings_of_our_own():
    given = dask.config.collect_env(COMPOSE["services"]["scheduler"]["environment"])
    ours = {name: value for name, value in SETTINGS.items() if name.split(".")[1] in ("scheduler", "diagnostics")}
    assert {name: dask.config.get(name, config=given) for name in ours} == ours


def test_kubernetes_runs_this_version_with_the_settings_of_compose():
    for role, part in DASK_CLUSTER["spec"].items():
        (container,) = part["spec"]["containers"]
        assert container["image"].endswith(f":{fedloom.__version__}")
        of_compose = COMPOSE["services"][role]["environment"]
        settings = {key: value for key, value in of_compose.items() if not re.search("AWS|__COMM__", key)}
        assert {each["name"]: each["value"] for each in container["env"] if each["name"] != "FEDLOOM_HOME"} == settings


def test_the_network_policy_covers_the_pods_of_the_cluster():
    pods = NETWORK_POLICY["spec"]["podSelector"]["matchLabels"]
    assert pods == {"dask.org/cluster-name": DASK_CLUSTER["metadata"]["name"]}


def test_no_two_services_build_an_image_under_one_name():
    names = [service.get("image", name) for name, service in COMPOSE["services"].items() if "build" in service]
    assert len(set(names)) == len(names) > 0
