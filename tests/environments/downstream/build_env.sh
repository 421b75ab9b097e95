#!/usr/bin/env bash
# Usage: build_env.sh kt|llama-factory|swift VENV. Builds .venv-downstream, .venv-llama-factory or .venv-swift from what
# VENV has already.
set -euo pipefail
cd "$(dirname "$0")/../../.."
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
layer() {
    create "$1"
    echo "import site; site.addsitedir('$theirs')" > "$ours/base_environment.pth"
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
elif [ "$1" = swift ]; then
    layer .venv-swift
    # What `swift sft` imports, in releases that it takes. All that it asks for would take minutes to install.
    install --no-compile --no-warn-conflicts huggingface-hub==1.33.0 fsspec==2026.2.0 modelscope-hub==0.5.1 \
        aiohttp cryptography einops json-repair pillow requests sentencepiece simplejson zstandard
    install --no-compile --no-deps ms-swift==4.6.0 modelscope==1.40.2 \
        transformers==5.17.0 peft==0.20.0 trl==0.29.1 datasets==4.8.4
else
    layer .venv-llama-factory
    install omegaconf
    install --no-deps torchdata
    install --no-deps llamafactory==0.9.5 trl==0.24.0 torchaudio==2.11.1
    # LLaMA-Factory imports it even for text. Its binaries are optional, and load only beside a CUDA build of torch.
    rm "$ours"/torchaudio/lib/*.so
fi
