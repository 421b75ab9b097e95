"""QLoRA under ZeRO-3 on two gloo ranks, against one plain process."""

import os
import sys
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from accelerate.utils import BnbQuantizationConfig, load_and_quantize_model
from peft import PeftModel
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from helpers.commands import ROOT, run
from helpers.models import VOCAB, build
from helpers.quantized import (
    BF16,
    FP16,
    FP32,
    PRECISIONS,
    UINT8,
    Fp8Model,
    as_bytes,
    assert_4bit_matches,
    assert_fp8_matches,
    build_4bit,
    load_4bit,
    load_qlora,
    logits_of,
    numbers,
    pretend_avx512_bf16,
    save_base,
    upcast,
    without_repacking,
)
from helpers.ranks import free_port
from helpers.tokenizer import tiny_tokenizer
from helpers.training import BATCH, MAX_NORM, Record, batch, make_optimizer, train_plain


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


def config(precision="no", **zero):
    zero = {
        "stage": 3,
        "stage3_gather_16bit_weights_on_model_save": True,
        "stage3_param_persistence_threshold": 0,
    } | zero
    sizes = {"reduce_bucket_size": 10_000, "stage3_prefetch_bucket_size": 1_000}
    fp16 = {"fp16": {"enabled": True, "loss_scale": 128}} if precision == "fp16" else {}
    return {
        "zero_optimization": zero | sizes,
        "train_micro_batch_size_per_gpu": BATCH // 2,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": MAX_NORM,
    } | fp16


def make_accelerator(precision="no", zero3_init_flag=False, **zero):
    del os.environ["ACCELERATE_USE_CPU"]  # with which upstream leaves DeepSpeed out
    plugin = DeepSpeedPlugin(config(precision, **zero), zero3_init_flag=zero3_init_flag)
    return Accelerator(deepspeed_plugin=plugin, mixed_precision=precision)


def prepare(accelerator, model):
    from deepspeed.accelerator import get_accelerator

    # DeepSpeed asks for fp16 instructions, and torch computes in fp16 without them.
    with mock.patch.object(get_accelerator(), "is_fp16_supported", lambda: True):
        return accelerator.prepare(model, make_optimizer(model))[0]


def train(accelerator, engine, steps=range(3), evaluates=False):
    from deepspeed.utils import safe_get_full_grad

    record = Record()

    def step_after_reading_gradients():
        scale = engine.optimizer.loss_scale if engine.fp16_enabled() else 1
        trained = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
        record.grads = record.grads or {name: safe_get_full_grad(p) / scale for name, p in trained.items()}
        type(engine).step(engine)

    engine.step = step_after_reading_gradients
    for step in steps:
        if evaluates:
            logits_of(engine)
        engine.train()
        ids = batch(step).chunk(2)[accelerator.process_index]
        loss = engine(input_ids=ids, labels=ids)["loss"]
        accelerator.backward(loss)
        record.losses.append(accelerator.reduce(loss.detach().float(), "mean").item())
        record.norms.append(accelerator.clip_grad_norm_(engine.parameters(), MAX_NORM))
    record.weights = {name: value.clone() for name, value in (accelerator.get_state_dict(engine) or {}).items()}
    return record


def train_qlora(base, precision, zero3_init_flag, options):
    accelerator = make_accelerator(precision, zero3_init_flag)
    model = pretend_avx512_bf16(load_qlora(base, seed=accelerator.process_index, **options))
    count = model.get_nb_trainable_parameters()
    engine = prepare(accelerator, model)
    record = train(accelerator, engine, evaluates=True)
    packed = [p for p in model.parameters() if hasattr(p, "quant_state")]
    assert {2 * p.ds_tensor.numel() / p.ds_numel for p in packed} == {1}
    assert model.get_nb_trainable_parameters() == count
    return record


QUICK = (1, 5, 6, 10)  # in which each storage, each precision and each value of the other options occurs
CASES = [
    pytest.param(storage, precision, number, marks=() if number in QUICK else pytest.mark.slow)
    for number, (storage, precision) in enumerate((s, p) for s in (UINT8, BF16, FP16, FP32) for p in PRECISIONS)
]


@pytest.mark.parametrize(("storage", "precision", "number"), CASES, ids=str)
def test_matches_one_process(two_ranks, base, storage, precision, number):
    """Each storage with each precision. The other options change in patterns that meet each of both."""
    options = {
        "storage": storage,
        "compute": PRECISIONS[precision],
        "quant_type": ("nf4", "fp4")[number % 2],
        "double": number // 2 % 2 == 1,
        "vocabulary": VOCAB + 3 if number % 4 == number // 4 else None,
    }
    records = two_ranks.run(train_qlora, base, precision, number % 5 % 2 == 1, options)
    assert_4bit_matches(records, train_plain(load_qlora(base, **options)), exact=precision == "no")


def test_trained_biases_in_another_type_than_the_layer_computes_in(two_ranks, base):
    options = {"bias": "all", "compute": FP32}
    records = two_ranks.run(train_qlora, base, "bf16", False, options)
    assert_4bit_matches(records, train_plain(load_qlora(base, **options)), exact=False)
    assert {value.dtype for name, value in records[0].weights.items() if name.endswith("bias")} == {BF16}


def resume(folder):
    # First, since Transformers partitions every model that it builds once there is a ZeRO-3 Accelerator.
    first, second = (build_4bit(storage=BF16, double=True, seed=seed) for seed in (int(os.environ["RANK"]), 5))
    accelerator = make_accelerator()
    engine = prepare(accelerator, first)
    train(accelerator, engine, range(1))
    accelerator.save_state(folder)
    straight = train(accelerator, engine, range(1, 3))

    accelerator.free_memory()
    engine = prepare(accelerator, second)
    accelerator.load_state(folder)
    return straight, train(accelerator, engine, range(1, 3))


def test_ranks_start_from_rank_0_and_resume_into_another_model(two_ranks, tmp_path):
    (straight, resumed), _ = two_ranks.run(resume, tmp_path)
    expected = train_plain(build_4bit(storage=BF16, double=True))
    assert straight.losses == pytest.approx(expected.losses[1:], rel=1e-5)
    assert resumed.losses == straight.losses
    assert as_bytes(resumed.weights) == as_bytes(expected.weights)
    torch.testing.assert_close(numbers(resumed.weights), numbers(straight.weights), rtol=0, atol=0)


def merge_and_save(base, folder):
    accelerator = make_accelerator()
    engine = prepare(accelerator, load_qlora(base, storage=BF16, double=True))
    merged = engine.module.merge_and_unload()
    state = accelerator.get_state_dict(engine)
    if accelerator.is_main_process:
        merged.save_pretrained(folder, state_dict={k.removeprefix("base_model.model."): v for k, v in state.items()})
    return logits_of(engine)


def test_merged_state_loads_again_with_the_same_logits(two_ranks, base, tmp_path):
    logits, _ = two_ranks.run(merge_and_save, base, tmp_path)
    expected = logits_of(load_qlora(base, storage=BF16, double=True).merge_and_unload())
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(logits_of(without_repacking(AutoModelForCausalLM.from_pretrained(tmp_path))), expected)


def fit(base, folder, resume=None):
    del os.environ["ACCELERATE_USE_CPU"]
    arguments = TrainingArguments(
        folder,
        deepspeed=config(),
        max_steps=3,
        per_device_train_batch_size=BATCH // 2,
        train_sampling_strategy="sequential",
        learning_rate=1e-2,
        adam_epsilon=1e-4,
        lr_scheduler_type="constant",
        max_grad_norm=MAX_NORM,
        eval_strategy="steps",
        eval_on_start=True,
        logging_steps=1,
        save_steps=2,
        disable_tqdm=True,
    )
    rows = [{"input_ids": ids, "labels": ids} for step in range(3) for ids in batch(step)]
    model = pretend_avx512_bf16(load_qlora(base, seed=1 if resume else 0, storage=FP16))
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:BATCH])
    trainer.train(resume)
    trainer.save_model()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def evaluate_twice(base):
    accelerator = make_accelerator()
    model = load_qlora(base, storage=BF16)
    engine = accelerator.prepare(model, make_optimizer(model))[0]
    first = logits_of(engine)
    engine.destroy()  # DeepSpeed cannot run two engines on one model
    return first, logits_of(accelerator.prepare(model, make_optimizer(model))[0])


def test_a_model_can_be_prepared_again(two_ranks, base):
    for logits in two_ranks.run(evaluate_twice, base)[0]:
        torch.testing.assert_close(logits, logits_of(load_qlora(base, storage=BF16)))


def test_stock_trainer_trains_saves_and_resumes(two_ranks, base, tmp_path):
    model = load_qlora(base, storage=FP16)
    expected = train_plain(model, optimizer=make_optimizer(model, weight_decay=0))
    for folder, checkpoint in (("first", None), ("second", str(tmp_path / "first" / "checkpoint-2"))):
        losses, _ = two_ranks.run(fit, base, str(tmp_path / folder), checkpoint)
        assert losses == pytest.approx(expected.losses, rel=1e-4)
        saved = PeftModel.from_pretrained(load_4bit(base, storage=FP16), tmp_path / folder)
        torch.testing.assert_close(logits_of(saved), logits_of(model), rtol=1e-3, atol=1e-4)


def train_fp8(block_size):
    accelerator = make_accelerator("bf16", stage=2)  # gloo cannot gather FP8, as stage 3 would
    return upcast(train(accelerator, prepare(accelerator, Fp8Model(accelerator.process_index, block_size))))


@pytest.mark.parametrize("block_size", [(8, 8), None])
def test_fp8_weights_and_scales_are_never_cast(two_ranks, block_size):
    assert_fp8_matches(two_ranks.run(train_fp8, block_size)[0], block_size=block_size)


def fp8_partitions():
    engine = prepare(make_accelerator("bf16"), Fp8Model())
    return [parameter.ds_tensor.view(UINT8) for parameter in engine.module.fp8.parameters()]


def test_nor_are_their_partitions(two_ranks):
    for *parts, whole in zip(*two_ranks.run(fp8_partitions), Fp8Model().fp8.parameters(), strict=True):
        assert torch.equal(torch.cat(parts), whole.data.flatten().view(UINT8))


def refused(zero):
    model = build_4bit()
    with pytest.raises(ValueError, match="quantized weights") as error:
        prepare(make_accelerator(**zero), model)
    return str(error.value)


@pytest.mark.parametrize(
    ("zero", "word"),
    [({"zero_quantized_weights": True}, "zero_quantized_weights"), ({"offload_param": {"device": "nvme"}}, "NVMe")],
)
def test_settings_that_would_change_the_bytes_are_refused(two_ranks, zero, word):
    assert all(word in message for message in two_ranks.run(refused, zero))


def quantize_partitioned():
    accelerator = make_accelerator(zero3_init_flag=True)
    with pytest.raises(ValueError, match="already partitioned"):
        load_and_quantize_model(build("dense"), BnbQuantizationConfig(load_in_4bit=True))
    with pytest.raises(ValueError, match="before it was quantized"):
        prepare(accelerator, build_4bit())


def test_a_model_that_is_already_partitioned_is_refused(two_ranks):
    two_ranks.run(quantize_partitioned)


def mean_of_ranks():
    accelerator = make_accelerator()
    accelerator.wait_for_everyone()
    return accelerator.num_processes, accelerator.reduce(torch.tensor(1.0 + accelerator.process_index), "mean").item()


def test_two_cpu_ranks_count_as_two(two_ranks):
    assert two_ranks.run(mean_of_ranks) == [(2, 1.5), (2, 1.5)]


def state_before_accelerator():
    del os.environ["ACCELERATE_USE_CPU"]
    PartialState()
    model = build_4bit()
    with pytest.raises(ValueError, match="2 processes were started for DeepSpeed"):
        prepare(Accelerator(deepspeed_plugin=DeepSpeedPlugin(config())), model)


def test_ranks_that_were_set_up_alone_are_refused(two_ranks):
    two_ranks.run(state_before_accelerator)


def test_the_example(base, tmp_path):
    tiny_tokenizer().save_pretrained(base)
    flags = ["--use_deepspeed", "--zero_stage", 3, "--zero3_save_16bit_model", "true", "--num_processes", 2]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", free_port(), *flags]
    run(
        *launcher,
        "--mixed_precision",
        "bf16",
        ROOT / "examples" / "qlora.py",
        base,
        "adapter",
        cwd=tmp_path,
        HF_HOME=tmp_path,
    )
    saved = PeftModel.from_pretrained(load_4bit(base), tmp_path / "adapter")
    factors = [p for name, p in saved.named_parameters() if "lora_B" in name]
    assert len(factors) == 14
    assert all(factor.any() for factor in factors)
