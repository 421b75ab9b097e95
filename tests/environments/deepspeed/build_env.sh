#!/usr/bin/env bash
# Builds .venv-deepspeed: DeepSpeed on top of the environment of the given Python, which is left as it is.
set -euo pipefail
cd "$(dirname "$0")/../../.."
base="$1"
prefix="$PWD/.venv-deepspeed"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

rm -rf "$prefix"
"$base" -m venv --without-pip "$prefix"
echo "import site; site.addsitedir('''$("$base" -c "$packages")''')" >"$("$prefix/bin/python" -c "$packages")/base.pth"

export DS_ACCELERATOR=cpu PATH="$prefix/bin:$PATH" TORCH_EXTENSIONS_DIR="$prefix/extensions"
python -m pip install --quiet --no-build-isolation --constraint constraints.txt deepspeed==0.20.3
# DeepSpeed compiles this when its first job starts, which takes longer than a test waits. It needs a C++ compiler.
python -c "from deepspeed.comm.torch import build_shm_op; build_shm_op()"
