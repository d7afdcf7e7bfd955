#!/bin/sh
# Usage: setup.sh FOLDER PEER      Builds the environment of pfl, flower or blazefl in FOLDER/PEER.
#
# pfl and flower take Python 3.11 ($PYTHON) and the CPU build of torch. Where pip finds no such wheel,
# point PIP_EXTRA_INDEX_URL at PyTorch's CPU index. blazefl needs Python 3.14, which micromamba brings.
set -eu
peer=${2:?usage: setup.sh FOLDER PEER}
pins=$(dirname "$0")/requirements/$peer.txt
mkdir -p "$1"
env=$(cd "$1" && pwd)/$peer
[ ! -e "$env" ] || exit 0
trap 'rm -rf "$env"' EXIT # Half an environment would pass for a whole one.
if [ "$peer" = blazefl ]; then
    micromamba create -q -y -p "$env" -c conda-forge \
        python=3.14.8 pytorch=2.10.0=cpu_mkl_py314_h6018c46_103 mkl=2025.3.1 numpy=2.5.5 pip
    "$env/bin/python" -m pip install -q --no-deps -r "$pins"
else
    "${PYTHON:-python3.11}" -m venv "$env"
    "$env/bin/pip" install -q --no-deps torch==2.13.0+cpu
    "$env/bin/pip" install -q -r "$pins"
fi
trap - EXIT
