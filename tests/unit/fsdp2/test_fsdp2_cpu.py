"""FSDP2 over gloo, with KT off."""

import dataclasses
import os

import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from torch import nn
from torch.distributed.tensor import DTensor

from helpers.commands import ROOT, launch
from helpers.models import build
from helpers.training import (
    assert_matches,
    make_accelerator,
    make_optimizer,
    prepared,
    relative_error,
    train,
    train_plain,
    train_prepared,
)

DENSE = {"kind": "dense"}


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["dense", "grouped"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_accumulation_steps": 3},
        {"fsdp": {"cpu_offload": True}},
        {"fsdp": {"cpu_ram_efficient_loading": True}},
    ],
    ids=str,
)
def test_ranks_with_different_seeds_train_rank_0s_model(ranks, kind, options):
    assert_matches(ranks(2).run(train, {"kind": kind}, kt=False, **options), train_plain(build(kind)))


class Marked(nn.Parameter):
    pass


@dataclasses.dataclass
class ExtendedPlugin(FullyShardedDataParallelPlugin):
    note: str = ""


def load_on_rank_0(ignored):
    plugin = ExtendedPlugin(fsdp_version=2, cpu_ram_efficient_loading=True, ignored_modules=ignored)
    accelerator, model = Accelerator(fsdp_plugin=plugin), build(**DENSE)
    model.model.layers[0].mlp.up_proj.weight = Marked(model.model.layers[0].mlp.up_proj.weight.data)
    for parameter in model.parameters() if accelerator.process_index else ():
        parameter.data.zero_()
    return train_prepared(accelerator, *accelerator.prepare(model, make_optimizer(model)))


@pytest.mark.parametrize("ignored", [None, "model.norm"])
def test_a_subclass_of_parameter_is_loaded_from_rank_0_too(ranks, ignored):
    assert_matches(ranks(2).run(load_on_rank_0, ignored), train_plain(build(**DENSE)))


def share_with_a_teacher():
    student = build(**DENSE)
    teachers = student.model.embed_tokens.weight
    make_accelerator(kt=False).prepare(student)
    return teachers.detach()


def test_a_parameter_that_another_model_shares_keeps_its_values(ranks):
    for weight in ranks(2).run(share_with_a_teacher):
        assert weight.equal(build(**DENSE).model.embed_tokens.weight)


def shard_as_under_torchrun(forces_cpu):
    del os.environ["ACCELERATE_USE_CPU"]
    accelerator, model, _ = prepared(DENSE, kt=False, cpu=forces_cpu or torch.cuda.is_available())
    assert accelerator.is_fsdp2
    assert AcceleratorState().distributed_type == PartialState().distributed_type == "FSDP"
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return sum(parameter.to_local().numel() for parameter in model.parameters())


@pytest.mark.parametrize("forces_cpu", [True, False])
def test_a_plugin_shards(ranks, forces_cpu):
    assert ranks(2).run(shard_as_under_torchrun, forces_cpu) == [build(**DENSE).num_parameters() // 2] * 2


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(ranks, precision):
    record = ranks(2).run(train, DENSE, kt=False, mixed_precision=precision)[0]
    expected = train_plain(build(**DENSE))
    assert 1e-5 < relative_error(record.grads, expected.grads) < 0.05
    assert {weight.dtype for weight in record.weights.values()} == {torch.float32}
    torch.testing.assert_close(record.losses, expected.losses, rtol=0.01, atol=0)


def save_and_resume(folder, state_dict_type):
    accelerator, model, optimizer = prepared(DENSE, kt=False, fsdp={"state_dict_type": state_dict_type})
    train_prepared(accelerator, model, optimizer, range(1))
    accelerator.save_state(folder)
    expected = train_prepared(accelerator, model, optimizer, range(1, 3))
    accelerator.load_state(folder)
    return train_prepared(accelerator, model, optimizer, range(1, 3)), expected


@pytest.mark.parametrize("state_dict_type", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_resume_is_exact(ranks, tmp_path, state_dict_type):
    resumed, expected = ranks(2).run(save_and_resume, tmp_path, state_dict_type)[0]
    assert resumed.losses == expected.losses
    torch.testing.assert_close(resumed.weights, expected.weights, rtol=0, atol=0)


def ask_for_fsdp1():
    with pytest.warns(UserWarning, match="FSDP1 cannot run on CPU"):
        return Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=1)).distributed_type


def test_fsdp1_stays_ddp_but_says_so(ranks):
    assert ranks(2).run(ask_for_fsdp1) == ["MULTI_CPU"] * 2


def test_a_rank_that_was_set_up_alone_is_refused(monkeypatch):
    PartialState(cpu=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="set up to run alone"):
        Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))


def gather_in_bursts():
    """A group of one rank ends its collectives at once, so two workers would meet within seconds."""
    groups = [torch.distributed.new_group([rank], backend="gloo") for rank in range(2)]
    group, one, gathered = groups[torch.distributed.get_rank()], torch.ones(4), torch.zeros(4)
    for _ in range(20):
        for work in [group.allgather_into_tensor_coalesced([gathered], [one]) for _ in range(1000)]:
            work.wait()
    return gathered.tolist(), group._get_backend(torch.device("cpu")).options._threads


def test_a_rank_survives_many_gathers(ranks):
    assert ranks(2).run(gather_in_bursts) == [([1.0] * 4, 1)] * 2


@pytest.mark.commands
def test_a_script_may_end_right_after_a_collective(tmp_path):
    script = ROOT / "tests" / "helpers" / "abrupt_end.py"
    result = launch(tmp_path, "--use_fsdp", "--fsdp_version", 2, "--num_processes", 2, script)
    assert result.stdout.count("freed") == 2, result.stdout
