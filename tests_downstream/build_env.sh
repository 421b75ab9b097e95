#!/usr/bin/env bash
# Usage: build_env.sh kt|llama-factory VENV. Builds .venv-downstream or .venv-llama-factory from what VENV has already.
set -euo pipefail
cd "$(dirname "$0")/.."
base="$2/bin/python"

site_packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
install() { "$base" -m pip --python "$prefix/bin/python" install --quiet "$@"; }
create() {
    prefix=$1
    rm -rf "$prefix"
    "$base" -m venv --without-pip "$prefix"
    theirs=$(site_packages "$base")
    ours=$(site_packages "$prefix/bin/python")
}

if [ "$1" = kt ]; then
    if [ "$(uname -sm)" != "Linux x86_64" ]; then
        echo "kt-kernel is built for Linux on x86-64 only, and this is $(uname -sm)." >&2
        exit 1
    fi
    create .venv-downstream
    # torch alone is borrowed: the metadata of stock Transformers and PEFT would hide faults that users of the forks meet.
    cp --archive --link "$theirs"/{torch,torchgen,functorch,torch-*.dist-info} "$ours" || install "$(grep ^torch== constraints.txt)"
    install --constraint constraints.txt --editable . pytest \
        "huggingface-hub>=1.5,<2" "tokenizers>=0.22,<=0.23.0" regex typer gguf
    # Their pins would bring the earlier accelerate-kt and another torch.
    install --no-deps transformers-kt==5.6.0.post6 peft-kt==0.18.1 kt-kernel==0.7.2
else
    create .venv-llama-factory
    echo "import site; site.addsitedir('$theirs')" > "$ours/base_environment.pth"
    install omegaconf
    install --no-deps torchdata
    install --no-deps llamafactory==0.9.5 trl==0.24.0 torchaudio==2.11.1
    # LLaMA-Factory imports it even for text. Its binaries are optional, and load only beside a CUDA build of torch.
    rm "$ours"/torchaudio/lib/*.so
fi
