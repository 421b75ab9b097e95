"""What transformers-kt, peft-kt and kt-kernel call. tests/environments/downstream runs those packages themselves."""

import functools
import inspect
import sys

import accelerate
import pytest
import torch
import torch.distributed.checkpoint
from accelerate import Accelerator, utils
from accelerate.utils import load_fsdp_model, save_fsdp_model
from torch import nn
from torch.distributed.tensor import DTensor

from helpers.commands import run
from helpers.models import WIDTH, build
from helpers.training import (
    MAX_NORM,
    assert_matches,
    batch,
    make_accelerator,
    make_optimizer,
    train_plain,
    train_prepared,
    whole,
)

DENSE_LORA = {"kind": "dense", "mode": "lora"}
PLACEHOLDER = "layers.0.experts.down_proj"
LAYOUTS = ["FULL_STATE_DICT", "SHARDED_STATE_DICT"]


def rank():
    return torch.distributed.get_rank()


@pytest.mark.parametrize(
    ("function", "added"),
    [
        (Accelerator.__init__, {"kt_config": None}),
        (Accelerator.clip_grad_norm_, {"rank_local_parameters": None}),
        (Accelerator.get_state_dict, {"adapter_only": False, "excluded_parameter_names": ()}),
        (save_fsdp_model, {"excluded_parameter_names": ()}),
        (load_fsdp_model, {"excluded_parameter_names": ()}),
        (utils.fsdp2_prepare_model, {"rank_local_parameter_names": ()}),
        (utils.fsdp2_load_full_state_dict, {"rank_local_parameter_names": ()}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_signatures_show_what_is_added_after_upstreams_arguments(function, added):
    ours, upstreams = (inspect.signature(each).parameters for each in (function, inspect.unwrap(function)))
    assert list(ours.values())[: len(upstreams)] == list(upstreams.values())
    assert {name: value.default for name, value in ours.items() if name not in upstreams} == added


def test_packages_are_found_under_their_forks_names(tmp_path):
    """Neither is imported. A folder of metadata is all that the lookup sees of peft-kt."""
    (tmp_path / "kt_kernel.py").write_text("raise ImportError")
    (tmp_path / "peft_kt-1.dist-info").mkdir()
    (tmp_path / "peft_kt-1.dist-info" / "METADATA").write_text("Name: peft-kt\nVersion: 1\n")
    script = """
from importlib import metadata
from accelerate import utils
found = metadata.metadata
metadata.metadata = lambda name: found("absent" if name == "peft" else name)
print(utils.KT_KERNEL_AVAILABLE, utils.is_peft_available(), utils.modeling.is_peft_available())"""
    assert run(sys.executable, "-c", script, PYTHONPATH=tmp_path).stdout == "True True True\n"
    assert utils.KT_KERNEL_AVAILABLE is False


def wrapped(seed=0):
    """With kt-kernel's markers. Its placeholders are missing from `state_dict`, but here they still compute."""
    model = build("grouped", "frozen", seed=seed)
    for layer, source in zip(model.layers, build("grouped").layers, strict=True):
        layer._is_kt_moe_wrapper, layer._experts_attr = True, "experts"
        layer.experts.load_state_dict(source.experts.state_dict())
        layer.experts._save_to_state_dict = layer.experts._load_from_state_dict = lambda *_: None
    return model


def train_wrapped(ignoring, fsdp):
    model = wrapped(rank())
    experts = [parameter for layer in model.layers for parameter in layer.experts.parameters()]
    ignored = {"nothing": None, "a list": [model.head], "a regex": "h.ad"}[ignoring]
    accelerator = make_accelerator(fsdp={"ignored_modules": ignored} | fsdp)
    model = accelerator.prepare(model)
    plain = [parameter for parameter in model.parameters() if not isinstance(parameter, DTensor)]
    assert [*map(id, plain)] == [*map(id, experts), *map(id, model.head.parameters() if ignored else ())]
    assert accelerator.state.fsdp_plugin.ignored_modules is ignored
    assert ignoring != "a list" or ignored == [model.head]
    return train_prepared(accelerator, model, accelerator.prepare(make_optimizer(model)))


@pytest.mark.sampled
@pytest.mark.parametrize("ignoring", ["nothing", "a list", "a regex"])
@pytest.mark.parametrize("fsdp", [{}, {"cpu_ram_efficient_loading": True, "activation_checkpointing": True}], ids=len)
def test_wrapped_experts_stay_out_of_fsdp2(ranks, ignoring, fsdp):
    assert_matches(ranks(2).run(train_wrapped, ignoring, fsdp), train_plain(wrapped()))


def prepare_with_device_map(bypass):
    model = wrapped()
    model.hf_device_map = {"embed": "cpu", "head": 0}
    accelerator = make_accelerator()
    accelerator.state.kt_config.bypass_device_map_check = bypass
    try:
        return isinstance(accelerator.prepare(model).head.weight, DTensor)
    except ValueError as error:
        return str(error)


def test_a_wrapped_model_may_have_a_device_map(ranks):
    assert ranks(2).run(prepare_with_device_map, True) == [True, True]
    assert all("`device_map`" in message for message in ranks(2).run(prepare_with_device_map, False))


def loss_with_gain(model, gain, ids):
    return model(input_ids=ids, labels=ids).loss * gain.square().mean()


def gain_of(owner):
    return torch.full((2 + owner,), 1.0 + owner, requires_grad=True)


def train_with_outside_tensors(kt, fsdp):
    accelerator, gain, norms = make_accelerator(kt, fsdp), gain_of(rank()), []
    model = build(**DENSE_LORA, seed=rank())
    model._is_kt_moe_wrapper, model._experts_attr, model.experts = True, "experts", nn.Identity()
    model = accelerator.prepare(model)
    optimizer = torch.optim.AdamW([*model.parameters(), gain], lr=1e-2, eps=1e-4, fused=True)
    optimizer = accelerator.prepare(optimizer)
    for step in range(3):
        accelerator.backward(loss_with_gain(model, gain, batch(step).chunk(2)[rank()]))
        measured = accelerator.clip_grad_norm_(model.parameters(), float("inf"), rank_local_parameters=[gain])
        norms.append(accelerator.clip_grad_norm_(model.parameters(), MAX_NORM, rank_local_parameters=iter([gain])))
        assert type(measured) is torch.Tensor and torch.equal(measured, norms[-1])
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return norms, gain.detach(), [whole(parameter) for parameter in model.parameters()]


@pytest.mark.parametrize(("kt", "fsdp"), [(True, {}), (False, {"ignored_modules": r".*\.0\.self_attn"})])
def test_staged_prepare_trains_and_clips_each_ranks_own_tensors(ranks, kt, fsdp):
    model, gains, norms = build(**DENSE_LORA), [gain_of(0), gain_of(1)], []
    optimizer = torch.optim.AdamW([*model.parameters(), *gains], lr=1e-2, eps=1e-4)
    for step in range(3):
        for gain, ids in zip(gains, batch(step).chunk(2), strict=True):
            (loss_with_gain(model, gain, ids) / 2).backward()
            gain.grad *= 2  # a rank's own gradient is not averaged
        norms.append(nn.utils.clip_grad_norm_([*model.parameters(), *gains], MAX_NORM))
        optimizer.step()
        optimizer.zero_grad()
    expected = [(norms, gain, list(model.parameters())) for gain in gains]
    torch.testing.assert_close(ranks(2).run(train_with_outside_tensors, kt, fsdp), expected, rtol=2e-4, atol=2e-5)


def test_extras_are_unscaled_and_clipped_in_one_process():
    accelerator, extra = make_accelerator(kt=False), torch.ones(1, requires_grad=True)
    accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=8.0), True
    accelerator.state._mixed_precision = "fp16"
    model = nn.Linear(1, 1, bias=False)
    accelerator.prepare(torch.optim.SGD([model.weight, extra]))
    accelerator.backward(3 * model.weight.sum() + 4 * extra.sum())
    assert accelerator.clip_grad_norm_(model.parameters(), 1.0, rank_local_parameters=[extra]) == 5
    assert [model.weight.grad.item(), extra.grad.item()] == pytest.approx([0.6, 0.8])


def stage_wrongly():
    accelerator, model = make_accelerator(kt=False), build("dense")
    early, outside = make_optimizer(model), torch.ones(1, requires_grad=True)
    with pytest.raises(ValueError, match="model comes first"):
        accelerator.prepare(early)
    with pytest.raises(KeyError, match="not parameters of the model"):
        accelerator.prepare(model, torch.optim.SGD([*model.parameters(), outside]))
    with pytest.raises(ValueError, match="one model"):
        accelerator.prepare(model, build("dense"), make_optimizer(build("grouped")))
    model = accelerator.prepare(model)
    with pytest.raises(ValueError, match="from before the model was sharded"):
        accelerator.prepare(early)
    with pytest.raises(ValueError, match="shares no parameter"):
        accelerator.prepare(torch.optim.SGD([outside]))
    with pytest.raises(ValueError if rank() else RuntimeError, match="shares no parameter"):
        accelerator.prepare(torch.optim.SGD([outside] if rank() else model.parameters()))
    return train_prepared(accelerator, model, accelerator.prepare(make_optimizer(model)))


def test_wrong_stages_are_refused_with_nothing_lost(ranks):
    assert_matches(ranks(2).run(stage_wrongly), train_plain(build("dense")))


def keep_registered(through_function, only_rank_0_loads):
    accelerator, model = make_accelerator(False, {"cpu_ram_efficient_loading": only_rank_0_loads}), build("grouped")
    names = [PLACEHOLDER, "head.bias"]
    own = {name: model.get_parameter(name) for name in names}
    for parameter in (*own.values(), model.head.weight, model.offset):
        nn.init.constant_(parameter, rank())
    accelerator.register_fsdp2_rank_local_parameters(model, ["embed.weight"])
    if through_function:
        utils.fsdp2_prepare_model(accelerator, model, names)
    else:
        accelerator.register_fsdp2_rank_local_parameters(model, (name for name in names))
        accelerator.prepare(model)
    assert {name for name, p in model.named_parameters() if not isinstance(p, DTensor)} == set(names)
    assert not whole(model.head.weight).any() and not model.offset.any()

    state = {name: torch.full_like(value, 5.0) for name, value in build("grouped").state_dict().items()}
    utils.fsdp2_load_full_state_dict(accelerator, model, state if rank() == 0 else {}, False, names)
    assert whole(model.head.weight).eq(5).all() and model.offset.eq(5).all()
    assert all(model.get_parameter(name) is p and p.eq(rank()).all() for name, p in own.items())


@pytest.mark.parametrize(("through_function", "only_rank_0_loads"), [(False, False), (False, True), (True, True)])
def test_registered_parameters_are_neither_sharded_nor_broadcast(ranks, through_function, only_rank_0_loads):
    ranks(2).run(keep_registered, through_function, only_rank_0_loads)


def swap_after_registering():
    accelerator, model = make_accelerator(kt=False), build("grouped")
    accelerator.register_fsdp2_rank_local_parameters(model, ["head.bias"])
    if rank():
        model.head.bias = nn.Parameter(model.head.bias.clone())
    with pytest.raises(RuntimeError, match=r"`head\.bias` was replaced"):
        accelerator.prepare(model)


def test_a_registered_parameter_must_stay(ranks):
    ranks(2).run(swap_after_registering)


def bad_calls(accelerator, model, folder):
    """Each function with good arguments, and bad ones with what the error says."""
    extra, parameters = torch.ones(1, requires_grad=True), list(model.parameters())
    where = {"fsdp_plugin": accelerator.state.fsdp_plugin, "accelerator": accelerator, "model": model}
    names = [("head.bias", "list of names"), ([""], "non-empty"), ([3], "non-empty"), (["head.bais"], "head.bias")]
    exclusions = [
        ({"excluded_parameter_names": value}, words) for value, words in [*names, (["head.bias"], "disagree")]
    ]
    return [
        (
            accelerator.register_fsdp2_rank_local_parameters,
            {"model": build("grouped"), "parameter_names": []},
            [
                ({"model": None}, "must be a torch.nn.Module"),
                ({"parameter_names": ["head.bias"] * 2}, "duplicate"),
                ({"parameter_names": ["head.bias"]}, "disagree"),
                ({"model": model, "parameter_names": ["head.bias"]}, "already sharded"),
                *(({"parameter_names": value}, words) for value, words in names),
            ],
        ),
        (
            accelerator.clip_grad_norm_,
            {"parameters": parameters, "max_norm": 1.0, "rank_local_parameters": []},
            [
                ({"norm_type": 1}, "must be 2"),
                ({"max_norm": -1.0}, "0 or more"),
                ({"max_norm": float("nan")}, "0 or more"),
                ({"parameters": parameters[::-1]}, "one prepared model"),
                ({"parameters": parameters[1:]}, "one prepared model"),
                ({"parameters": None}, "iterable"),
                ({"rank_local_parameters": [extra, extra]}, "duplicate"),
                ({"rank_local_parameters": [model.get_parameter(PLACEHOLDER)]}, "overlaps"),
                ({"rank_local_parameters": [model.head.bias]}, "plain tensors"),
                ({"rank_local_parameters": ["extra"]}, "plain tensors"),
            ],
        ),
        (
            accelerator.get_state_dict,
            {"model": model},
            [({"adapter_only": 1}, "True or False"), ({"adapter_only": True}, "disagree"), *exclusions],
        ),
        (
            functools.partial(utils.fsdp2_prepare_model, accelerator),
            {"model": build("grouped")},
            [({"rank_local_parameter_names": ["head.bias"]}, "disagree")],
        ),
        (save_fsdp_model, where | {"output_dir": folder, "adapter_only": True}, exclusions),
        (load_fsdp_model, where | {"input_dir": folder, "adapter_only": True}, exclusions),
    ]


def call_wrongly_on_rank_1(folder):
    accelerator = make_accelerator()
    for function, good, mistakes in bad_calls(accelerator, accelerator.prepare(wrapped()), folder):
        for bad, words in mistakes:
            with pytest.raises(RuntimeError, match=f"(?i)(?=.*rank 1).*{words}"):
                function(**good | (bad if rank() else {}))
        function(**good)


def test_one_ranks_bad_argument_is_an_error_on_all(ranks, tmp_path):
    ranks(2).run(call_wrongly_on_rank_1, tmp_path)


def test_errors_keep_their_types_in_one_process():
    accelerator, model = make_accelerator(kt=False), build("grouped")
    register, extra = accelerator.register_fsdp2_rank_local_parameters, torch.ones(1)
    for kind, words, call in [
        (TypeError, "Module", lambda: register(None, [])),
        (TypeError, "list of names", lambda: register(model, "head.bias")),
        (ValueError, "unknown", lambda: register(model, ["tail"])),
        (ValueError, "need FSDP2", lambda: register(model, ["head.bias"])),
        (TypeError, "True or False", lambda: accelerator.get_state_dict(model, adapter_only="yes")),
        (ValueError, "unknown", lambda: accelerator.get_state_dict(model, excluded_parameter_names=["offset"])),
        (ValueError, "must be 2", lambda: accelerator.clip_grad_norm_([], 1, 1, rank_local_parameters=[])),
        (ValueError, "overlaps", lambda: accelerator.clip_grad_norm_([extra], 1, rank_local_parameters=[extra])),
    ]:
        with pytest.raises(kind, match=words):
            call()


def use_under_ddp():
    accelerator, model = Accelerator(cpu=True), build("grouped", "frozen")
    with pytest.raises(RuntimeError, match="one plain process or FSDP2"):
        accelerator.clip_grad_norm_(model.parameters(), 1, rank_local_parameters=[])
    return set(accelerator.get_state_dict(accelerator.prepare(model), adapter_only=True))


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def test_under_ddp(ranks):
    assert ranks(2).run(use_under_ddp) == [set(trainable(build("grouped", "frozen")))] * 2


def select(*arguments):
    accelerator = make_accelerator()
    return accelerator.get_state_dict(accelerator.prepare(wrapped()), True, *arguments)


@pytest.mark.parametrize("size", [1, 2])
def test_get_state_dict_selects(ranks, size):
    model = wrapped()
    first, *others = ranks(size).run(select, True, [PLACEHOLDER])
    torch.testing.assert_close(first, trainable(model), rtol=0, atol=0)
    assert others == [{}] * (size - 1)
    assert {type(value) for value in first.values()} == {torch.Tensor}

    rest = ranks(size).run(select, False, ["head.bias", PLACEHOLDER])[0]
    assert model.state_dict().keys() - rest.keys() == ({"head.bias"} if size > 1 else {"head.bias", "offset"})


def save_and_load(folder, layout):
    accelerator = make_accelerator(fsdp={"state_dict_type": layout})
    plugin, saved, loaded = accelerator.state.fsdp_plugin, wrapped(), wrapped(1)
    excluded = [PLACEHOLDER, "head.bias"]
    nn.init.constant_(loaded.get_parameter(PLACEHOLDER), rank())
    save_fsdp_model(plugin, accelerator, accelerator.prepare(saved), folder, 0, True, excluded)
    loaded = accelerator.prepare(loaded)
    with pytest.raises(RuntimeError, match=r"trainable parameters: `head\.bias` is missing"):
        load_fsdp_model(plugin, accelerator, loaded, folder, adapter_only=True)
    loaded.embed.requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"trainable parameters: `embed\.weight` is unexpected"):
        load_fsdp_model(plugin, accelerator, loaded, folder, adapter_only=True, excluded_parameter_names=excluded)
    loaded.embed.requires_grad_(True)
    load_fsdp_model(plugin, accelerator, loaded, folder, adapter_only=True, excluded_parameter_names=excluded)
    assert loaded.get_parameter(PLACEHOLDER).eq(rank()).all()
    return accelerator.get_state_dict(loaded, adapter_only=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_exclusions_are_not_saved_and_come_out_unchanged(ranks, tmp_path, layout):
    expected = trainable(wrapped()) | {"head.bias": wrapped(1).head.bias}
    torch.testing.assert_close(ranks(2).run(save_and_load, tmp_path, layout)[0], expected, rtol=0, atol=0)
    if layout == "FULL_STATE_DICT":
        assert torch.load(tmp_path / "pytorch_model_fsdp.bin").keys() == expected.keys() - {"head.bias"}


def move(action, folder, mode, layout, kt, seed):
    accelerator = make_accelerator(kt, {"state_dict_type": layout})
    model = accelerator.prepare(build("qwen", mode, seed=seed))
    function = {"save": save_fsdp_model, "load": load_fsdp_model, "stock": inspect.unwrap(save_fsdp_model)}[action]
    function(accelerator.state.fsdp_plugin, accelerator, model, str(folder), adapter_only=True)
    return accelerator.get_state_dict(model, adapter_only=True)


def keys_in(folder):
    if (file := folder / "pytorch_model_fsdp.bin").exists():
        return set(torch.load(file, weights_only=False))
    metadata = torch.distributed.checkpoint.FileSystemReader(folder / "pytorch_model_fsdp_0").read_metadata()
    return {key.removeprefix("model.") for key in metadata.state_dict_metadata}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", ["lora", "frozen"])
def test_with_kt_off_the_format_is_upstreams_and_loading_takes_both(ranks, tmp_path, mode, layout):
    expected = trainable(build("qwen", mode))
    for kt in (False, True):
        ranks(2).run(move, "save", tmp_path / str(kt), mode, layout, kt, 0)
        for loads_with_kt in (False, True):
            loaded, _ = ranks(2).run(move, "load", tmp_path / str(kt), mode, layout, loads_with_kt, 1)
            torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert keys_in(tmp_path / "True") == set(expected)
    if (mode, layout) != ("lora", "FULL_STATE_DICT") or not accelerate.__version__.startswith("1.14"):  # a fault there
        ranks(2).run(move, "stock", tmp_path / "stock", mode, layout, False, 0)
        assert keys_in(tmp_path / "False") == keys_in(tmp_path / "stock")


def load_for_evaluation(folder, layout):
    accelerator = make_accelerator(False, {"state_dict_type": layout, "activation_checkpointing": True})
    where = accelerator.state.fsdp_plugin, accelerator
    save_fsdp_model(*where, accelerator.prepare(build(**DENSE_LORA)), folder, adapter_only=True)
    accelerator.wait_for_everyone()
    model = accelerator.prepare(build(**DENSE_LORA, seed=1).requires_grad_(False))
    load_fsdp_model(*where, model, folder, adapter_only=True)
    others = [name for name, _ in model.named_parameters() if "lora_" not in name]  # with checkpointing's wrappers
    return accelerator.get_state_dict(model, excluded_parameter_names=others)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_frozen_adapter_loads(ranks, tmp_path, layout):
    loaded, _ = ranks(2).run(load_for_evaluation, str(tmp_path), layout)
    torch.testing.assert_close(loaded, trainable(build(**DENSE_LORA)), rtol=0, atol=0)


def replace_the_sharding_function():
    """As llamafactory-kt does."""
    calls, ours = [], accelerate.accelerator.fsdp2_prepare_model
    accelerate.accelerator.fsdp2_prepare_model = lambda accelerator, model: calls.append(model) or model
    try:
        model = make_accelerator(kt=False).prepare(nn.Linear(WIDTH, 1))
    finally:
        accelerate.accelerator.fsdp2_prepare_model = ours
    return calls == [model] and not isinstance(model.weight, DTensor)


def test_a_package_may_replace_the_sharding_function(ranks):
    assert ranks(2).run(replace_the_sharding_function) == [True, True]
