"""Merge the demo's adapter, convert the result for llama.cpp, and ask its server the demo's held-out questions."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import snapshot_download

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from chat_data import DEFAULT_DATA, DEFAULT_MODEL, read_conversations
from demo import hold_out

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def export(adapter, folder):
    start = time.monotonic()
    process = subprocess.Popen([Path(sys.executable).with_name("accelerate-kt"), "export", adapter, folder])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("The export failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"The export took {time.monotonic() - start:.0f} s, and {peak / 1e9:.1f} GB of memory at its peak.")
    return folder


def convert(model, tools, scratch, kind="f16"):
    gguf = scratch / "model.gguf"
    command = [sys.executable, tools / "converter" / "convert_hf_to_gguf.py", model, "--outfile", gguf]
    converted = subprocess.run([*command, "--outtype", kind], capture_output=True, text=True)
    if converted.returncode:
        raise SystemExit(converted.stderr[-2000:])
    return gguf


@contextmanager
def serving(model, tools, scratch):
    gguf = convert(model, tools, scratch)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [tools / "bin" / "llama-server", "-m", gguf, "--host", "127.0.0.1", "--port", str(port), "-c", "512"]
    with subprocess.Popen([*command, "--jinja", "--offline", "--log-disable"]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), _DIRECT.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1/chat/completions"
        finally:
            server.terminate()


def answer(url, messages):
    body = json.dumps({"messages": messages, "temperature": 0, "max_tokens": 32}).encode()
    with _DIRECT.open(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as response:
        return " ".join(json.load(response)["choices"][0]["message"]["content"].split())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", help="what `make demo` saved")
    parser.add_argument("tools", type=Path, help="has bin/llama-server, and llama.cpp's source in converter/")
    arguments = parser.parse_args()
    _, held_out = hold_out(read_conversations(DEFAULT_DATA), DEFAULT_DATA)
    with tempfile.TemporaryDirectory() as scratch:
        merged = export(arguments.adapter, Path(scratch, "merged"))
        for name, model in (("base", snapshot_download(DEFAULT_MODEL)), ("merged", merged)):
            with serving(model, arguments.tools, Path(scratch)) as url:
                answers = [answer(url, messages[:-1]) for messages in held_out]
            right = [given == messages[-1]["content"] for given, messages in zip(answers, held_out, strict=True)]
            print(f"\nThe {name} model gives {sum(right)} of {len(right)} answers exactly.")
            print(f"  Question: {held_out[0][-2]['content']}\n  Answer:   {answers[0]}")
    return 0 if right[0] else 1  # the answer that the demo shows


if __name__ == "__main__":
    sys.exit(main())
