"""QLoRA under FSDP2 on gloo ranks, with real bitsandbytes, against one plain process."""

import itertools
import os
from unittest import mock

import pytest
import torch
from accelerate import init_empty_weights
from accelerate.utils import load_fsdp_model, save_fsdp_model
from peft import PeftModel
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from accelerate_kt.fsdp2 import quantized
from helpers.commands import ROOT, launch
from helpers.models import VOCAB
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
from helpers.tokenizer import tiny_tokenizer
from helpers.training import BATCH, MAX_NORM, batch, make_accelerator, make_optimizer, train_plain, train_prepared

BY_PLAN = {"auto_wrap_policy": None}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_base(tmp_path_factory.mktemp("base"))
    tiny_tokenizer().save_pretrained(folder)
    return folder


def prepare(make_model, kt=False, **options):
    """Each rank makes its model from another seed: all must end up with rank 0's."""
    accelerator = make_accelerator(kt, **options)
    model = make_model(accelerator.process_index)
    return accelerator, *accelerator.prepare(model, make_optimizer(model))


def packed_weights(model):
    return [module.weight for module in model.modules() if "quant_state" in vars(module)]


def distance(actual, expected):
    return (actual.float() - expected).norm() / expected.norm()


def train_loaded(base, precision, fsdp, options):
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING=str(fsdp["cpu_ram_efficient_loading"]))
    accelerator, model, optimizer = prepare(
        lambda seed: pretend_avx512_bf16(load_qlora(base, seed, **options)), mixed_precision=precision, fsdp=fsdp
    )
    assert {weight.numel() / weight.to_local().numel() for weight in packed_weights(model)} == {2}
    logits_of(model)
    record = train_prepared(accelerator, model, optimizer, range(1))
    logits_of(model)
    counts = model.get_nb_trainable_parameters(), model.num_parameters()
    rest = train_prepared(accelerator, model, optimizer, range(1, 3))
    record.losses, record.norms, record.weights = record.losses + rest.losses, record.norms + rest.norms, rest.weights
    return record, counts


def cases():
    """Each storage with each precision. Of the switches, each two meet in all four ways; or all do, if asked."""
    pairs = itertools.product((UINT8, BF16, FP16, FP32), PRECISIONS)
    if os.environ.get("ALL_QLORA"):
        return [(*pair, "".join(bits)) for pair in pairs for bits in itertools.product("01", repeat=5)]
    switches = [
        "00000",
        "11111",
        "01010",
        "10101",
        "00110",
        "11001",
        "01101",
        "10010",
        "11100",
        "00011",
        "10011",
        "01100",
    ]
    return [(*pair, bits) for pair, bits in zip(pairs, switches, strict=True)]


@pytest.mark.parametrize(("storage", "precision", "switches"), cases(), ids=str)
def test_matches_one_process(ranks, base, storage, precision, switches):
    fp4, double, ram_efficient, resized, by_plan = (bit == "1" for bit in switches)
    options = {
        "storage": storage,
        "compute": PRECISIONS[precision],
        "quant_type": "fp4" if fp4 else "nf4",
        "double": double,
        "vocabulary": VOCAB + 3 if resized else None,
    }
    fsdp = {"cpu_ram_efficient_loading": ram_efficient} | (BY_PLAN if by_plan else {})
    records, counts = zip(*ranks(2).run(train_loaded, base, precision, fsdp, options), strict=True)
    model = load_qlora(base, **options)
    assert set(counts) == {(model.get_nb_trainable_parameters(), model.num_parameters())}
    assert_4bit_matches(records, train_plain(model), exact=precision == "no")


def train_built(options, **accelerator_options):
    return train_prepared(*prepare(lambda seed: build_4bit(seed=seed, **options), **accelerator_options))


@pytest.mark.parametrize(
    ("size", "options", "settings"),
    [
        pytest.param(2, {"kind": "qwen", "storage": BF16}, {"kt": True}, id="host experts"),
        pytest.param(1, {"kind": "granite"}, {"kt": True}, id="host experts in one process"),
        pytest.param(2, {"kind": "grouped", "mode": "frozen"}, {"kt": True}, id="hand-written, with trained biases"),
        pytest.param(3, {"storage": FP32, "double": True}, {}, id="uneven shards"),
        pytest.param(2, {}, {"fsdp": {"activation_checkpointing": True, "cpu_offload": True}}, id="saving memory"),
    ],
)
def test_beside_other_features(ranks, size, options, settings):
    assert_4bit_matches(ranks(size).run(train_built, options, **settings), train_plain(build_4bit(**options)))


def train_with_whole_weights(base, is_old_torch):
    fsdp = {} if is_old_torch else {"ignored_modules": r".*\.mlp"}
    with mock.patch.object(quantized, "_torch_shards_integers", lambda: not is_old_torch):
        accelerator, model, optimizer = prepare(lambda seed: load_qlora(base, seed), fsdp=fsdp)
    assert sum(type(weight).__name__ == "Params4bit" for weight in packed_weights(model)) == (14 if is_old_torch else 6)
    return train_prepared(accelerator, model, optimizer)


@pytest.mark.parametrize("is_old_torch", [False, True], ids=["ignored", "torch cannot shard integers"])
def test_weights_that_stay_whole(ranks, base, is_old_torch):
    assert_4bit_matches(ranks(2).run(train_with_whole_weights, base, is_old_torch), train_plain(load_qlora(base)))


def train_from_rank_0_alone(base):
    def make_model(rank):
        model = load_qlora(base, storage=BF16)
        for module in model.modules() if rank else ():
            for name, old in list(module.named_parameters(recurse=False)):
                setattr(module, name, type(old)(old.data.to("meta"), requires_grad=old.requires_grad))
        return model

    return train_prepared(*prepare(make_model, fsdp={"cpu_ram_efficient_loading": True}))


def test_other_ranks_need_no_weights(ranks, base):
    assert_4bit_matches(ranks(2).run(train_from_rank_0_alone, base), train_plain(load_qlora(base, storage=BF16)))


def prepare_unloaded():
    import bitsandbytes as bnb

    with init_empty_weights():
        model = torch.nn.Sequential(bnb.nn.Linear4bit(8, 8))
    with pytest.raises(ValueError, match="Rank 0 has not loaded the weight of `0`"):
        make_accelerator(False).prepare(model, make_optimizer(model))


def test_rank_0_needs_them(ranks):
    ranks(2).run(prepare_unloaded)


def train_biases(base):
    accelerator, model, optimizer = prepare(lambda seed: load_qlora(base, seed, bias="all"), mixed_precision="bf16")
    train_prepared(accelerator, model, optimizer, range(1))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.zero_()
    return logits_of(model), accelerator.get_state_dict(model)


def test_a_bias_in_another_type_than_its_layer_computes_in_follows_its_shards(ranks, base):
    (logits, state), _ = ranks(2).run(train_biases, base)
    model = load_qlora(base, bias="all")
    model.load_state_dict(state, strict=False)
    assert distance(logits, logits_of(model)) < 0.03


def with_nans(_):
    model = build_4bit(storage=BF16, compute=BF16)
    for weight in packed_weights(model):
        weight.data[::7] = torch.nan
    return model


def types_gathered():
    accelerator, model, _ = prepare(with_nans, mixed_precision="bf16")
    with mock.patch.object(torch, "_foreach_copy_", wraps=torch._foreach_copy_) as copy:
        logits_of(model)
    return [tensor for call in copy.call_args_list for tensor in call.args[1]], accelerator.get_state_dict(model)


def test_packed_bytes_never_travel_as_floats(ranks):
    """Some of them read as NaN, and a copy between floats need not keep a NaN's bits."""
    (copied, state), _ = ranks(2).run(types_gathered)
    assert any(value.isnan().any() for value in state.values())
    assert copied
    assert not any(tensor.isnan().any() for tensor in copied)


def resume(folder, options, settings):
    accelerator, model, optimizer = prepare(lambda seed: build_4bit(seed=seed, **options), **settings)
    train_prepared(accelerator, model, optimizer, range(1))
    accelerator.save_state(folder)
    straight = train_prepared(accelerator, model, optimizer, range(1, 3))

    accelerator.free_memory()
    other = build_4bit(seed=5, **options)
    for (name, parameter), own in zip(other.named_parameters(), build_4bit(**options).parameters(), strict=True):
        if ".experts." in name:  # a checkpoint leaves them out
            parameter.data = own.data
    accelerator, model, optimizer = prepare(lambda _: other, **settings)
    accelerator.load_state(folder)
    return straight, train_prepared(accelerator, model, optimizer, range(1, 3))


@pytest.mark.sampled
@pytest.mark.parametrize("state_dict_type", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
@pytest.mark.parametrize(
    ("options", "kt"), [({"double": True}, False), ({"kind": "granite", "storage": BF16, "double": True}, True)]
)
def test_a_resume_brings_the_scales_with_the_bytes(ranks, tmp_path, state_dict_type, options, kt):
    settings = {"kt": kt, "fsdp": {"state_dict_type": state_dict_type}}
    (straight, resumed), _ = ranks(2).run(resume, tmp_path, options, settings)
    assert resumed.losses == straight.losses
    assert as_bytes(resumed.weights) == as_bytes(build_4bit(**options).state_dict())
    torch.testing.assert_close(numbers(resumed.weights), numbers(straight.weights), rtol=0, atol=0)


def move_adapter(folder, kt):
    fsdp, options = {"state_dict_type": "FULL_STATE_DICT"}, {"kind": "granite"}
    for seed, action in enumerate((save_fsdp_model, load_fsdp_model)):
        accelerator, model, _ = prepare(lambda _, seed=seed: build_4bit(seed=seed, **options), kt, fsdp=fsdp)
        action(accelerator.state.fsdp_plugin, accelerator, model, folder, adapter_only=True)
    return accelerator.get_state_dict(model)


@pytest.mark.parametrize("kt", [False, True])
def test_an_adapters_checkpoint_holds_no_scales(ranks, tmp_path, kt):
    state, _ = ranks(2).run(move_adapter, tmp_path, kt)
    assert not any("absmax" in name for name in torch.load(tmp_path / "pytorch_model_fsdp.bin"))
    assert as_bytes(state) == as_bytes(build_4bit("granite", seed=1).state_dict())


def train_merge_and_save(base, folder, options):
    accelerator, model, optimizer = prepare(
        lambda seed: load_qlora(base, seed, **options), fsdp={"reshard_after_forward": False}
    )
    state = train_prepared(accelerator, model, optimizer).weights
    if accelerator.is_main_process:
        model.save_pretrained(folder / "adapter", state_dict=state)
    logits_of(model)
    merged = model.merge_and_unload()
    state = accelerator.get_state_dict(merged)
    if accelerator.is_main_process:
        merged.save_pretrained(folder / "merged", state_dict=state)
    return logits_of(model)


@pytest.mark.parametrize("options", [{"storage": UINT8}, {"storage": BF16, "double": True}], ids=["uint8", "bf16"])
def test_a_merged_model_loads_in_stock_transformers(ranks, base, tmp_path, options):
    logits, _ = ranks(2).run(train_merge_and_save, base, tmp_path, options)
    expected = PeftModel.from_pretrained(load_4bit(base, **options), tmp_path / "adapter").merge_and_unload()
    loaded = without_repacking(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))
    assert as_bytes(loaded.state_dict()).keys() == as_bytes(expected.state_dict()).keys()
    torch.testing.assert_close(logits_of(loaded), logits_of(expected))
    torch.testing.assert_close(logits, logits_of(expected))


def train_fp8(block_size):
    return upcast(train_prepared(*prepare(lambda seed: Fp8Model(seed, block_size), mixed_precision="bf16")))


@pytest.mark.parametrize("block_size", [(8, 8), None], ids=["block scales", "one scale"])
def test_fp8_weights_and_scales_are_never_cast(ranks, block_size):
    assert_fp8_matches(ranks(2).run(train_fp8, block_size)[0], block_size=block_size)


def fit(base, folder, options, state_dict_type, resume=None, **arguments):
    os.environ.update(
        ACCELERATE_USE_FSDP="true",
        FSDP_VERSION="2",
        FSDP_STATE_DICT_TYPE=state_dict_type,
        FSDP_CPU_RAM_EFFICIENT_LOADING="true",
    )
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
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
        **arguments,
    )
    rows = [{"input_ids": ids, "labels": ids} for step in range(3) for ids in batch(step)]
    model = pretend_avx512_bf16(load_qlora(base, seed=1 if resume else arguments.process_index, **options))
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:BATCH])
    trainer.train(resume)
    trainer.save_model()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("options", "state_dict_type", "bf16"),
    [({"storage": UINT8}, "SHARDED_STATE_DICT", False), ({"storage": FP16, "compute": BF16}, "FULL_STATE_DICT", True)],
)
def test_stock_trainer_trains_saves_and_resumes(ranks, base, tmp_path, options, state_dict_type, bf16):
    model = load_qlora(base, **options)
    expected = train_plain(model, optimizer=make_optimizer(model, weight_decay=0))
    for folder, checkpoint in (("first", None), ("second", str(tmp_path / "first" / "checkpoint-2"))):
        losses, _ = ranks(2).run(fit, base, str(tmp_path / folder), options, state_dict_type, checkpoint, bf16=bf16)
        assert losses == pytest.approx(expected.losses, rel=1e-2 if bf16 else 1e-4)
        saved = PeftModel.from_pretrained(load_4bit(base, **options), tmp_path / folder)
        untrained = distance(logits_of(load_qlora(base, **options)), logits_of(model))
        assert distance(logits_of(saved), logits_of(model)) < untrained * (0.2 if bf16 else 1e-3)


@pytest.mark.commands
def test_the_example(base, tmp_path):
    launch(tmp_path, "--use_fsdp", "--fsdp_version", 2, "--num_processes", 2, ROOT / "examples/qlora.py", base, "out")
    saved = PeftModel.from_pretrained(load_4bit(base), tmp_path / "out")
    factors = [parameter for name, parameter in saved.named_parameters() if "lora_B" in name]
    assert len(factors) == 14
    assert all(factor.any() for factor in factors)
