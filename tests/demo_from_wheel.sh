#!/bin/sh
# Builds the wheel, installs it in a new environment, and runs the demo there. From the repository's root, with uv:
#     sh tests/demo_from_wheel.sh python3.11 lowest-direct
#     sh tests/demo_from_wheel.sh python3.15 highest
set -eu
python=$1
resolution=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH PREFECT_API_URL MLFLOW_TRACKING_URI DASK_SCHEDULER_ADDRESS FEDLOOM_STORE

uv build --quiet --out-dir "$work/dist"
uv venv --quiet --python "$python" "$work/venv"
# Asked for through the wheel, our dependencies would not count as direct ones.
uv pip install --quiet --python "$work/venv" --resolution "$resolution" --requirements pyproject.toml --extra auth --extra hf
uv pip install --quiet --python "$work/venv" --no-deps "$work"/dist/*.whl
uv pip freeze --python "$work/venv" | grep -E '^(dask|mlflow|numpy|pandas|prefect|sqlalchemy|torch)=='

cd "$work"
export FEDLOOM_HOME="$work/home"
venv/bin/fedloom init stragglers
venv/bin/fedloom sweep stragglers.yaml
