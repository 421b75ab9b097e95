"""A Transformers model under XLA's FSDPv2, sharded over two XLA devices."""

import os
from functools import partial

import numpy as np
import torch
import torch_xla
from accelerate import Accelerator
from torch.testing import assert_close
from torch_xla import runtime
from torch_xla.distributed import spmd
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from helpers.module_trees import layout

TOKENS = torch.arange(32).reshape(4, 8)


def build():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, use_cache=False
    )
    return LlamaForCausalLM(config)


def step(model, tokens):
    model.zero_grad()
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


def shard_output(output, mesh):
    spmd.mark_sharding(getattr(output, "logits", output), mesh, ("fsdp", None, None))


def train_and_save(folder):
    os.environ["CPU_NUM_DEVICES"] = "2"
    del os.environ["ACCELERATE_USE_CPU"]
    runtime.use_spmd()
    spmd.set_global_mesh(spmd.Mesh(np.arange(2), (2, 1), ("fsdp", "tensor")))
    policy = partial(transformer_auto_wrap_policy, transformer_layer_cls={LlamaDecoderLayer})
    live = SpmdFullyShardedDataParallel(build(), shard_output=shard_output, auto_wrap_policy=policy)
    tokens = TOKENS.to(torch_xla.device())
    wrapped = layout(live)
    assert sum(kind is SpmdFullyShardedDataParallel for _, kind, _ in wrapped) == 3

    logits = []
    for name in ("first", "second"):  # the second step shows that the live model trains on
        step(live, tokens)
        torch_xla.sync()
        model = Accelerator().unwrap_model(live, recursive=True)
        assert layout(model) == layout(build())
        assert layout(live) == wrapped
        assert all(ours is theirs for ours, theirs in zip(model.parameters(), live.parameters(), strict=True))
        assert all("devices=" in torch_xla._XLAC._get_xla_sharding_spec(weight) for weight in live.parameters())
        model.save_pretrained(folder / name, state_dict={key: value.cpu() for key, value in model.state_dict().items()})
        with torch.no_grad():
            logits.append(live(input_ids=tokens).logits.cpu())
    return logits


def test_it_trains_is_saved_unwrapped_and_loads_in_stock_transformers(ranks, tmp_path):
    (logits,) = ranks(1).run(train_and_save, tmp_path)
    reference = build()
    for name, on_xla in zip(("first", "second"), logits, strict=True):
        loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(report.values())
        assert_close(loaded(TOKENS).logits, on_xla)
        step(reference, TOKENS)
        assert_close(loaded.state_dict(), reference.state_dict())
