"""Weights that are on disk, downcast or quantized behave as plain ones: never NaN, and no write is lost."""

import copy
import functools
import io
import random

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load as load_bytes
from safetensors.torch import save as save_bytes
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

import accelerate_kt
from accelerate_kt.moe.parallel.sharding import owned_by
from accelerate_kt.moe.weights import lazy, states
from accelerate_kt.moe.weights.states import Move, State, state_of
from accelerate_kt.moe.weights.storage import compact_storage
from helpers.loading import launched, load, load_and_prepare, plain_model, save_checkpoint
from helpers.training import batch, make_accelerator, whole


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("checkpoint"), experts=3)


def assigned(source):
    other = nn.Parameter(torch.zeros(source.shape), requires_grad=False)
    other.data = source
    return other


def pickled(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def set_data(tensor):
    tensor.data = tensor * 1.001


def fill_through_numpy(tensor):
    tensor.numpy()[..., 0] = 0.0101


def add_to_a_slice(tensor):
    tensor[..., 1:2] += 1e-4


# Each takes a tensor of any shape. What it returns joins the tensors that later operations pick from.
ALIASES = {
    "detach": Tensor.detach,
    "data": lambda t: t.data,
    "first": lambda t: t[:1],
    "narrow": lambda t: torch.narrow(t, -1, 0, min(3, t.shape[-1])),
    "transpose": lambda t: t.mT if t.ndim > 1 else t,
    "flatten": Tensor.flatten,
    "chunk": lambda t: t.chunk(2)[-1],
    "iterate": lambda t: next(iter(t)) if t.ndim > 1 else t,
    "as_tensor": torch.as_tensor,
    "Tensor": lambda t: Tensor(t) if t.dtype == torch.float32 else t,
    "Parameter": lambda t: nn.Parameter(t.detach(), requires_grad=False),
    "assign": assigned,
    "assign detached": lambda t: assigned(t.detach()),
    "numpy": lambda t: torch.from_numpy(t.numpy()),
    "dlpack": torch.from_dlpack,
}
COPIES = {
    "clone": Tensor.clone,
    "tensor": torch.tensor,
    "asarray": lambda t: torch.asarray(t, copy=True),
    "as double": lambda t: torch.as_tensor(t, dtype=torch.float64),
    "new_tensor": lambda t: torch.ones(1).new_tensor(t),
    "round trip": lambda t: t.half().float(),
    "to": lambda t: t.to("cpu", t.dtype, False, True),
    "deepcopy": copy.deepcopy,
    "pickle": pickled,
    "safetensors": lambda t: load_bytes(save_bytes({"t": t.detach().contiguous()}))["t"],
    "list": lambda t: torch.tensor(t.tolist()),
    "cat": lambda t: torch.cat([t, t]),
    "keyword": lambda t: torch.add(input=t, other=t),
    "copy into": lambda t: torch.zeros(t.shape).copy_(t),
}
WRITES = {
    "mul_": lambda t: t.mul_(1.001),
    "through data": lambda t: t.data.add_(1e-4),
    "through a slice's data": lambda t: t[0].data.mul_(0.999),
    "slice": lambda t: t[0].zero_(),
    "setitem": add_to_a_slice,
    "out": lambda t: torch.mul(t, 1.001, out=t),
    "foreach": lambda t: torch._foreach_add_([t], 1e-4)[0],
    "init": lambda t: nn.init.constant_(t, 0.0101),
    "inplace flag": lambda t: nn.functional.relu(t, inplace=True),
    "same values": lambda t: t.copy_(t.clone()),
    "set_data": set_data,
    "fill through numpy": fill_through_numpy,
}
OPERATIONS = ALIASES | COPIES | WRITES
ROUTED = torch.linspace(-1, 1, 3 * 64).view(3, 64), torch.tensor([[0, 1], [1, 2], [2, 0]]), torch.ones(3, 2)


def first_experts(model):
    return model.model.layers[0].mlp.experts


def held(checkpoint, state):
    launched(None if state in ("on disk", "downcast") else state)
    model = load(checkpoint).requires_grad_(False)
    return first_experts(model if state == "on disk" else make_accelerator().prepare(model))


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:torch.asarray")
@pytest.mark.parametrize("state", ["on disk", "downcast", "int8", "int4"])
def test_random_operations_give_what_plain_weights_give(checkpoint, state):
    originals = first_experts(plain_model(checkpoint, state if "int" in state else None).requires_grad_(False))
    originals = held(checkpoint, state), originals
    for seed in range(150):
        pick, modules, done = random.Random(seed), copy.deepcopy(originals), []
        assert isinstance(modules[0].down_proj, lazy.LazyParameter)
        pairs = [[module.down_proj for module in modules]]
        for _ in range(pick.randint(1, 7)):
            name, index = pick.choice(list(OPERATIONS)), pick.randrange(len(pairs))
            mode = pick.choice([torch.enable_grad, torch.no_grad, torch.inference_mode])
            # Only the weight itself: torch forbids later writes to what was made in this mode.
            index = 0 if mode is torch.inference_mode else index
            done.append((name, index, mode.__name__))
            with mode():
                results = [OPERATIONS[name](tensor) for tensor in pairs[index]]
            if results[1] is not None:
                is_argument = [result is tensor for result, tensor in zip(results, pairs[index], strict=True)]
                assert name not in WRITES or is_argument[0] == is_argument[1], done
                pairs.append(results)
                if mode is torch.inference_mode or pick.random() < 0.3:
                    assert torch.equal(*pairs.pop()), done
            del results
            if len(pairs) > 1 and pick.random() < 0.2:
                del pairs[pick.randrange(1, len(pairs))]
            if pick.random() < 0.2:
                torch.testing.assert_close(*(module(*ROUTED) for module in modules), msg=str(done))
        torch.testing.assert_close(*(module(*ROUTED) for module in modules), msg=str(done))
        assert all(ours.dtype == plain.dtype and torch.equal(ours, plain) for ours, plain in pairs), done


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:torch.asarray")
@pytest.mark.parametrize("state", ["downcast", "int4"])
def test_no_read_changes_how_a_weight_is_held(checkpoint, state):
    experts = held(checkpoint, state)
    before = accelerate_kt.describe(experts)
    for name, read in (ALIASES | COPIES).items():
        read(experts.state_dict()["down_proj"])
        if name != "assign":  # which shares the parameter's memory for good
            read(experts.down_proj)
        assert accelerate_kt.describe(experts) == before, name
    experts.load_state_dict(copy.deepcopy(experts.state_dict()))
    assert accelerate_kt.describe(experts) == before
    assert compact_storage(experts.down_proj) not in states._lenders


@pytest.mark.parametrize(
    ("held_as", "state"), [("on disk", State.ON_DISK), ("downcast", State.DOWNCAST), ("int4", State.QUANTIZED)]
)
def test_a_weight_makes_only_the_moves_in_the_table(checkpoint, monkeypatch, held_as, state):
    experts = held(checkpoint, held_as)
    accelerate_kt.describe(experts)
    assert state_of(experts.down_proj) is state_of(experts.gate_up_proj) is state
    states.upcast(experts.gate_up_proj)
    assert state_of(experts.gate_up_proj) is (state if state is State.ON_DISK else State.PLAIN)

    move = Move.USE if state is State.ON_DISK else Move.EDIT
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=f"{state.value} cannot become plain"):
        patch.setattr(states, "_lenders", set())  # or an edit that an earlier test left would be refused first
        patch.setattr(move, "sources", set())
        copy.deepcopy(experts.down_proj).add_(1)
    view = experts.down_proj.data.numpy()
    view += 1  # which torch does not see
    assert state_of(experts.down_proj) is State.PLAIN


def test_the_table_reaches_every_state_and_none_leaves_a_remote_weight():
    assert {state for move in Move for state in move.targets} == set(State)
    remote = owned_by(nn.Parameter(torch.empty(0, 4)), 1)
    assert state_of(remote) is State.REMOTE
    assert not any(State.REMOTE in move.sources for move in Move)
    with pytest.raises(RuntimeError, match="remote cannot become plain by the move STORE"):
        states.store(remote, torch.ones(2, 4), None)
    assert remote.shape == (0, 4)


def test_slicing_every_weight_holds_one_upcast_copy_at_a_time(checkpoint):
    _, model, _ = load_and_prepare(checkpoint, "qwen", "frozen", "int4")
    storages = {weight: storage for weight in model.parameters() if (storage := compact_storage(weight))}
    copies = [weight[0].any() and sum(each in states._lenders for each in storages.values()) for weight in storages]
    assert copies == [1] * 4


@pytest.mark.parametrize("mode", ["frozen", "full"])
def test_views_and_hooks_from_before_prepare_still_reach_the_weight(checkpoint, mode):
    launched()
    model, seen = load(checkpoint).requires_grad_(mode == "full"), []
    weight = first_experts(model).down_proj
    view = weight.data
    if mode == "full":
        weight.register_hook(seen.append)
    assert isinstance(weight, lazy.LazyParameter)
    make_accelerator().prepare(model)
    view.zero_()
    outputs = first_experts(model)(*ROUTED)
    assert not outputs.any()
    if mode == "full":
        outputs.sum().backward()
        assert len(seen) == 1


def spread_like(weight, values):
    return distribute_tensor(values, weight.device_mesh, weight.placements) if isinstance(weight, DTensor) else values


def own_part(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def as_trl_syncs_a_reference(tensor):
    tensor.data.mul_(0.9).add_(spread_like(tensor, torch.full(tensor.shape, 0.0101)), alpha=0.1)


def zero_expert_0(tensor):
    if not isinstance(tensor, DTensor) or dist.get_rank() == 0:
        own_part(tensor)[0].zero_()


SPLIT_WRITES = [
    *(WRITES[name] for name in ("mul_", "through data", "out", "init", "same values", "set_data")),
    lambda t: t[:, 0].mul_(1.001),
    lambda t: t.detach().mT.mul_(1.001),
    lambda t: t.copy_(t * 1.001),
    lambda t: own_part(t).mul_(1.001),
    as_trl_syncs_a_reference,
    zero_expert_0,
]


def after_each_write(make_model):
    """Each on a weight that is still held as it was loaded."""
    results = []
    for start in range(0, len(SPLIT_WRITES), 4):
        model = make_model()
        weights = [p for name, p in model.named_parameters() if ".experts." in name]
        for write, weight in zip(SPLIT_WRITES[start : start + 4], weights, strict=True):
            with torch.no_grad():
                write(weight)
        results += [model(input_ids=batch(0)).logits.detach(), *map(whole, weights)]
    return results


def split_model(checkpoint, format):
    model = load_and_prepare(checkpoint, "qwen", "frozen", format)[1]
    weight, before = first_experts(model).down_proj, accelerate_kt.describe(model)
    assert weight.dtype == weight.full_tensor().dtype == torch.float32
    assert accelerate_kt.describe(model) == before
    assert before.weight_format == (format or "bf16")
    with pytest.raises(TypeError, match="must be set to a DTensor"):
        weight.data = torch.zeros(weight.shape)
    return model


@pytest.mark.parametrize("format", [None, "int8"])
def test_writes_to_split_experts_are_kept_in_the_type_that_was_asked_for(ranks, checkpoint, format):
    expected = after_each_write(functools.partial(plain_model, checkpoint, format))
    for actual in ranks(2).run(after_each_write, functools.partial(split_model, checkpoint, format)):
        torch.testing.assert_close(actual[::5], expected[::5], rtol=1e-4, atol=1e-5)
        del actual[::5]
        torch.testing.assert_close(actual, [t for index, t in enumerate(expected) if index % 5], rtol=1e-6, atol=0)
