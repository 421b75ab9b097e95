"""The examples, started as their docstrings say, on a tiny model."""

import ast
import csv
import json
import os
import re
import runpy
import shlex
import shutil
import sys

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM

import _accelerate_kt_command
import demo
from chat_data import DEFAULT_DATA, IGNORED, encode, read_conversations
from helpers.commands import ROOT, launch
from helpers.models import build
from helpers.tokenizer import tiny_tokenizer

LINE = '{"prompt": "caf\u00e9\u2028?", "completion": "yes"}'
MESSAGES = [{"role": "user", "content": "caf\u00e9\u2028?"}, {"role": "assistant", "content": "yes"}]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    build("granite").save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def files_run_by(test_file):
    """Those that it imports, and those that are named in a test that starts a process."""
    for node in ast.walk(ast.parse(test_file.read_text("utf-8"))):
        match node:
            case ast.Import(names=[ast.alias(name=module)]) | ast.ImportFrom(module=module):
                yield f"{module}.py"
            case ast.FunctionDef(name=name) if name.startswith("test_"):
                source = ast.unparse(node)
                yield from re.findall(r"(\w+\.py)'", source) if re.search(r"\b(launch|run)\(", source) else ()


def test_every_example_is_run_by_a_test():
    run = {name for file in (ROOT / "tests").rglob("test_*.py") for name in files_run_by(file)}
    assert [script.name for script in (ROOT / "examples").rglob("*.py") if script.name not in run] == []


def assert_experts_were_trained(checkpoint, adapter):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(checkpoint), adapter)
    factors = [p for name, p in model.named_parameters() if ".experts." in name and "lora_B" in name]
    assert len(factors) == 4
    assert all(
        torch.all(factor.view(-1, 4).abs().sum(0) > 0) for factor in factors
    )  # B starts at zero, for each expert


@pytest.mark.commands
@pytest.mark.parametrize(
    ("script", "processes"),
    [
        ("plain_loop.py", 2),
        ("with_trainer.py", 2),
        ("with_trl.py", 1),
        pytest.param("with_trl.py", 2, marks=pytest.mark.slow),
    ],
)
def test_unchanged_script(checkpoint, tmp_path, script, processes):
    file = ROOT / "examples" / script
    result = launch(tmp_path, "--use_kt", "--num_processes", processes, file, checkpoint, "adapter")
    assert f"This rank holds {8 // processes} of their 8 experts" in result.stderr
    assert_experts_were_trained(checkpoint, tmp_path / "adapter")


def run_script(script, *arguments):
    os.environ["ACCELERATE_USE_KT"] = "true"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / script))


def test_the_recipe_for_a_large_model(ranks, tmp_path, monkeypatch, capsys):
    build("qwen", dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    page = (ROOT / "docs" / "large-models.md").read_text("utf-8").replace("Qwen/Qwen3-30B-A3B", "base")
    lines = re.findall(r"(?m)^accelerate(?:-kt .*| launch .*long_run.py.*)", page.replace("mine.jsonl", "data"))
    estimate, train, *exports = (shlex.split(line, comments=True) for line in lines)
    shutil.copy(DEFAULT_DATA, tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    for steps in (1, 2):
        ranks(1).run(run_script, "long_run.py", *train[-3:], f"--steps={steps}")
    assert capsys.readouterr().out.count("'grad_norm'") == 2  # the second run did not repeat the first step
    for command in (estimate, *exports):
        monkeypatch.setattr(sys, "argv", command)
        assert _accelerate_kt_command.main() == 0
    base, merged = (AutoModelForCausalLM.from_pretrained(name).model.layers[0] for name in ("base", "output/merged"))
    assert not merged.mlp.experts.down_proj.equal(base.mlp.experts.down_proj)


SHARDED = ("--use_fsdp", "--fsdp_version", 2, "--num_processes", 2)


@pytest.mark.commands
def test_ignored_modules(tmp_path):
    build("dense").save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    result = launch(tmp_path, *SHARDED, ROOT / "examples" / "ignored_modules.py", "base", "trained")
    assert "7 parameters are whole" in result.stdout
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "trained").state_dict()
    for name, before in build("dense").state_dict().items():
        assert 0 < (trained[name] - before).abs().max() < 1e-3, name


@pytest.mark.commands
def test_fsdp_plan(tmp_path):
    output = launch(tmp_path, *SHARDED, ROOT / "examples" / "fsdp_plan.py").stdout
    assert "['embedding', 'blocks.0', 'blocks.1', 'head']" in output
    assert "[1, 2, 3, 4, 5]" in output


def test_demo(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", f"--model={checkpoint}", f"--output={tmp_path}", "--learning_rate=0.03"])
    demo.main()
    before, after = map(float, re.findall(r"training: held-out loss (\S+)", output := capsys.readouterr().out))
    assert after < before and re.search(r"trained at [1-9][\d,.]+ tokens/s", output)
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")
    assert_experts_were_trained(checkpoint, tmp_path)


def test_held_out_examples_are_never_trained_on():
    training, held_out = demo.hold_out(read_conversations(DEFAULT_DATA) * 2, "")
    assert (len(training), len(held_out)) == (2 * 84, 12)
    assert not any(messages in training for messages in held_out)


def test_only_the_answer_is_learned():
    tokenizer = tiny_tokenizer()
    assert tokenizer.decode([label for label in encode(tokenizer, MESSAGES)["labels"] if label != IGNORED]) == "yes</s>"


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{LINE}\r\n\r\n  \r\n",
        json.dumps({"messages": MESSAGES, "id": 1}),
        json.dumps({"prompt": MESSAGES[:1], "completion": MESSAGES[1:]}),
        json.dumps({"messages": [message | {"role": message["role"].title()} for message in MESSAGES]}),
        json.dumps({"messages": MESSAGES}, indent="\t"),
        json.dumps([{"messages": MESSAGES}], indent=2),
        f"{LINE},\n\ufeff",
    ],
)
def test_ordinary_data_files(tmp_path, text):
    (tmp_path / "data.jsonl").write_bytes(text.encode())
    assert read_conversations(tmp_path / "data.jsonl") == [MESSAGES]


def turns(*texts, system=None):
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + messages


def write_rows(file, rows):
    if file.suffix == ".parquet":
        Dataset.from_list(rows).to_parquet(file)
    elif file.suffix == ".jsonl":
        file.write_text("\n".join(map(json.dumps, rows)))
    else:
        with open(file, "w", newline="", encoding="utf-8-sig") as table:
            writer = csv.DictWriter(table, list(rows[0]), delimiter="\t" if file.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return file


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".tsv", ".parquet"])
@pytest.mark.parametrize(
    "keys",
    [("prompt", "input", "completion"), ("instruction", "input", "output"), ("instruction", "context", "response")],
)
def test_every_part_of_a_question_reaches_the_model(tmp_path, capsys, keys, suffix):
    rows = [("Be brief.", "Add", '1,\n"2"', "007"), ("", "Name it", "", "None")]
    file = write_rows(tmp_path / f"data{suffix}", [dict(zip(("system", *keys), row, strict=True)) for row in rows])
    assert read_conversations(file) == [turns('Add\n\n1,\n"2"', "007", system="Be brief."), turns("Name it", "None")]
    assert "does not see" not in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"system": "s", "messages": turns(*"abcd")},
        {"system": "s", "messages": turns(*"abcd", system="s")},
        {"system": "s", "instruction": "c", "output": "d", "history": [["a", "b"]]},
        {
            "conversations": [
                {"from": role, "value": text}
                for role, text in zip(["system", *["human", "gpt"] * 2], "sabcd", strict=True)
            ]
        },
    ],
)
def test_layouts_with_several_turns(tmp_path, capsys, row, suffix):
    assert read_conversations(write_rows(tmp_path / f"data{suffix}", [row | {"id": "1"}])) == [
        turns(*"abcd", system="s")
    ]
    assert "the model does not see `id`." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("data.csv", "prompt,completion\na,b\nc,d,e", "line 3: there are more cells"),
        ("data.csv", 'prompt,completion\na,"b\nc,d', "line 3: unexpected end of data"),
        ("data.csv", "prompt,completion\na", "line 2: .*must both be text"),
        ("data.parquet", "prompt", "Cannot read"),
    ],
)
def test_a_bad_table_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match=message):
        read_conversations(tmp_path / name)


def test_a_bare_number_is_its_text(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"prompt": "a\tb", "completion": 1.50}')
    assert [message["content"] for message in read_conversations(tmp_path / "data.jsonl")[0]] == ["a\tb", "1.50"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "completion": "b",}', "line 3 column"),
        ('{"prompt": "a", "completion": "b"', "delimiter"),
        ('{"text": "a"}', "no `prompt`"),
        ("[1]", "not a JSON object"),
        ('{"Promt": "a", "completion": "b"}', "`Promt`, which may be meant as `prompt`"),
        ('{"prompt": "a", "prompt": "b", "completion": "c"}', "`prompt` is given twice"),
        ('{"prompt": "a", "completion": null}', "must both be text"),
        ('{"messages": [{"role": "human", "content": "a"}]}', "`role` is 'human', but must be one of system"),
        ('{"messages": [{"role": "user", "contents": "a"}]}', "meant as `content`"),
        (json.dumps({"messages": MESSAGES, "input": "a"}), "`input` would not reach the model"),
        (json.dumps({"messages": turns("a", "b", system="c"), "system": "d"}), "`system` differs"),
        (json.dumps({"messages": MESSAGES[::-1]}), "no question followed by an answer"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "data.jsonl").write_text(f"{LINE}\n\n{line}\n{LINE}\n", encoding="utf-8", newline="\r\n")
    with pytest.raises(SystemExit, match=f"line 3: .*{message}.*Write each line as"):
        read_conversations(tmp_path / "data.jsonl")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b" \n", "holds no examples"), (b"[]", "holds no examples"), (b"\n\xe9", "line 2: .*UTF-8")],
)
def test_a_file_that_cannot_be_used(tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        read_conversations(tmp_path / "data.jsonl")
