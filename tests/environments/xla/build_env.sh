#!/usr/bin/env bash
# Builds .venv-xla: torch-xla on its CPU runtime, and this clone of accelerate-kt. About 1.5 GB.
set -euo pipefail
cd "$(dirname "$0")/../../.."
prefix="$PWD/.venv-xla"  # absolute, or conda takes it for the name of an environment

if [ "$(uname -sm)" != "Linux x86_64" ]; then
    echo "torch-xla is built for Linux on x86-64 only, and this is $(uname -sm)." >&2
    exit 1
fi
if ! conda=$(type -P micromamba || type -P mamba || type -P conda); then
    echo "The XLA tests take PyTorch from conda-forge. Install micromamba, mamba or conda, and put it on PATH." >&2
    exit 1
fi

# torch-xla needs the PyTorch of its own minor version and a shared libpython. conda-forge has both, without CUDA.
rm -rf "$prefix"
"$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    python=3.11 pip "pytorch=2.9.1=cpu_generic*"
"$prefix/bin/python" -m pip install --quiet --constraint <(grep -v '^torch==' constraints.txt) \
    torch-xla==2.9.0 pytest --editable ".[transformers]"
