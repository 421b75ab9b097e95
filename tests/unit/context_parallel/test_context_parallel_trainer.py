"""Stock `Trainer` and `SFTTrainer` with `cp_size=2`, against the same trainer in one process."""

import os

import pytest
import torch
from accelerate import ParallelismConfig
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from helpers.context_parallel import assert_refused, make_batch, make_model, refusal
from helpers.tokenizer import tiny_tokenizer

CLOSE = {"rtol": 2e-4, "atol": 2e-5}
ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def rows_of(style, length):
    """Rows differ in their number of labels."""
    batches = [make_batch(step, style, length) for step in range(4)]
    rows = [{name: value[row].tolist() for name, value in batch.items()} for batch in batches for row in range(4)]
    for number, row in enumerate(rows):
        row["labels"][length - number % 3 :] = [-100] * (number % 3)
    return rows


def fit(folder, model, style, length, kt=False, trl=False, resume=None, trainer_options=None, **arguments):
    size = int(os.environ.get("WORLD_SIZE", "1"))
    dp = max(size // 2, 1)
    os.environ["ACCELERATE_USE_KT"] = str(kt)  # in one process too, since stock counts a router's loss twice here
    arguments = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "max_steps": 2,
        "per_device_train_batch_size": 4 // dp,
        "per_device_eval_batch_size": 4 // dp,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
        "include_num_input_tokens_seen": "all",
        "parallelism_config": ParallelismConfig(cp_size=2, dp_shard_size=dp) if size > 1 else None,
    } | arguments
    rows = rows_of(style, length)
    options = {"train_dataset": Dataset.from_list(rows), "eval_dataset": Dataset.from_list(rows[:8])}
    if trl:
        trainer = SFTTrainer(make_model(**model), SFTConfig(**arguments), processing_class=tiny_tokenizer(), **options)
    else:
        trainer = Trainer(make_model(**model), TrainingArguments(**arguments), **options | (trainer_options or {}))
    result = {"loss before": trainer.evaluate()["eval_loss"]} if resume is None else {}
    trainer.train(resume)
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    result |= {name: [float(entry[name]) for entry in steps] for name in ("loss", "grad_norm")}
    result["tokens"] = steps[-1]["num_tokens"] if trl else trainer.state.num_input_tokens_seen
    if not trl:
        logits, labels, _ = trainer.predict(Dataset.from_list(rows[:7]))  # the last batch is not full
        result |= {"logits": logits[1:] if isinstance(logits, tuple) else logits, "labels": labels}
    trainer.save_model(folder / "final")
    return result


def saved(folder, model):
    if model.get("kind") == "custom":
        return load_file(folder / "final" / "model.safetensors")
    return AutoModelForCausalLM.from_pretrained(folder / "final").state_dict()


CASES = {
    "alone": (2, {}, "plain", 16, {}),
    "with dp_shard_size": (4, {}, "left", 13, {"include_num_input_tokens_seen": "non_padding"}),
    "packed, smoothed": (2, {}, "packed", 14, {"label_smoothing_factor": 0.1}),
    "a custom model": (2, {"kind": "custom"}, "shifted", 13, {}),
    "host experts, a router loss": (2, {"kind": "qwen", "config": ROUTER_LOSS}, "plain", 13, {"kt": True}),
    "tokens counted by rank": (
        2,
        {"kind": "qwen", "config": ROUTER_LOSS},
        "right",
        13,
        {"average_tokens_across_devices": False, "kt": True},
    ),
    "TRL": (2, {"kind": "qwen"}, "plain", 13, {"trl": True, "router_aux_loss_coef": 0.5}),
}


@pytest.mark.parametrize(("size", "model", "style", "length", "arguments"), CASES.values(), ids=CASES)
def test_trains_evaluates_and_saves(ranks, tmp_path, size, model, style, length, arguments):
    results = ranks(size).run(fit, tmp_path / "split", model, style, length, **arguments)
    (expected,) = ranks(1).run(fit, tmp_path / "plain", model, style, length, **arguments)
    for result in results:
        assert result["tokens"] == expected["tokens"]
        torch.testing.assert_close(result, expected, **CLOSE)
    torch.testing.assert_close(saved(tmp_path / "split", model), saved(tmp_path / "plain", model), **CLOSE)


def test_resumes(ranks, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1}
    whole, _ = ranks(2).run(fit, tmp_path, {}, "left", 13, **options)
    resumed, _ = ranks(2).run(fit, tmp_path, {}, "left", 13, resume=str(tmp_path / "checkpoint-1"), **options)
    torch.testing.assert_close(resumed["logits"], whole["logits"], rtol=0, atol=0)


def test_a_loss_function_that_cannot_shift_is_refused(ranks, tmp_path):
    messages = ranks(2).run(refusal, fit, tmp_path, {}, "plain", 16, trainer_options={"compute_loss_func": max})
    assert_refused(messages, "compute_loss_func")
