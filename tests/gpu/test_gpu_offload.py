"""`kt_offload_dense`, checkpointed activations on the host, and the chunked loss: results, and the GPU's peak."""

import dataclasses
import gc
import os

import pytest
import torch
import transformers
from accelerate import Accelerator, PartialState
from peft import LoraConfig, get_peft_model

import simulated_cuda
from accelerate_kt import KTransformersPlugin, chunk_loss
from accelerate_kt.cli.estimate import memory
from accelerate_kt.cli.estimate.shape import build, read_config, shape_of
from accelerate_kt.moe.ops import schedule
from helpers import jobs
from helpers.jobs import Job
from helpers.launched import LaunchedPool
from helpers.loading import for_mode, load, plain_model, save_checkpoint
from helpers.training import assert_matches, make_optimizer, train_plain, train_prepared


@pytest.fixture(scope="module")
def offloading():
    """As `ranks`, but launched with `--kt_offload_dense`."""
    pools = {}
    yield lambda size: pools.setdefault(size, LaunchedPool(size, flags=["--kt_offload_dense"]))
    for pool in pools.values():
        pool.close()


@pytest.mark.parametrize(
    ("job", "size", "device"),
    [
        pytest.param(Job("sft", "lora", "bf16"), 1, "gpu", marks=pytest.mark.needs("trl")),
        pytest.param(Job("sft", "modules_to_save"), 2, "cpu", marks=pytest.mark.needs("trl")),
        pytest.param(Job("dpo", "lora"), 1, "cpu", marks=pytest.mark.needs("trl")),
        pytest.param(Job("grpo", "lora"), 1, "cpu", marks=pytest.mark.needs("trl")),
        (Job("trainer", "full", "fp16"), 1, "cpu"),
        (Job("trainer", "lora", accumulation=2), 1, "cpu"),
        (Job("loop", "full"), 2, "gpu"),
    ],
    ids=str,
)
def test_trains_resumes_and_generates_as_stock(offloading, stock, tmp_path, job, size, device):
    def run(name, **options):
        return offloading(size).run(jobs.run, job, base, tmp_path / name, size, expert_device=device, **options)

    base, tolerance = jobs.write_checkpoint(tmp_path / "base", job), jobs.TOLERANCES[job.precision]
    expected, outcomes = stock(jobs.run, job, base, tmp_path / "stock", size), run("first")
    for outcome in outcomes:
        jobs.assert_same_training(outcome, expected, job.precision)
        assert outcome.evaluation == pytest.approx(expected.evaluation, rel=tolerance / 10, abs=tolerance / 10)
        assert (outcome.logits - expected.logits).norm() <= tolerance * expected.logits.norm()
    resumed = dataclasses.replace(
        run("resumed", resume=tmp_path / "first" / "checkpoint-2")[0], start=outcomes[0].start
    )
    jobs.assert_close_by_name(resumed.updates, outcomes[0].updates, tolerance / 10, "resumed update")


def train_from_disk(folder, kind, cache):
    os.environ.update(ACCELERATE_KT_EXPERT_CACHE=str(cache), ACCELERATE_KT_EXPERT_DEVICE="gpu")
    accelerator, model = Accelerator(), load(folder, device_map={"": 0})
    model.gradient_checkpointing_enable({"use_reentrant": False}, offload=True)
    model = chunk_loss(for_mode(model, kind, "lora"), 7)
    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    assert model.device == accelerator.device
    return train_prepared(accelerator, model, optimizer)


@pytest.mark.parametrize(("kind", "method", "size"), [("qwen", "fp8", 1), ("gpt_oss", "mxfp4", 2)])
def test_every_saving_at_once_on_a_quantized_checkpoint(offloading, tmp_path, kind, method, size):
    folder = save_checkpoint(tmp_path, kind, method)
    records = offloading(size).run(train_from_disk, folder, kind, tmp_path / "cache")
    assert_matches(records, train_plain(for_mode(plain_model(folder), kind, "lora")), tolerance=1e-4)


# Qwen3-235B, Mixtral and DeepSeek-V3 with every width, and the tokens, at 1/16 or 1/32, and fewer experts and layers.
SCALE = 16
ATTENTION = torch.nn.functional.scaled_dot_product_attention
EXPERTS = {"num_experts_per_tok": 8, "dtype": "bfloat16", "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SCALED = {
    "qwen": transformers.Qwen3MoeConfig(
        **EXPERTS | {"vocab_size": 9496, "hidden_size": 256, "moe_intermediate_size": 96, "num_experts": 16},
        **{"num_attention_heads": 16, "num_key_value_heads": 1, "head_dim": 32},
    ),
    "mixtral": transformers.MixtralConfig(  # whose wide experts make streaming the peak
        **EXPERTS | {"vocab_size": 2000, "hidden_size": 256, "intermediate_size": 896, "num_experts_per_tok": 2},
        **{"num_attention_heads": 8, "num_key_value_heads": 2},
    ),
    "deepseek": transformers.DeepseekV3Config(
        **EXPERTS | {"vocab_size": 4040, "hidden_size": 224, "intermediate_size": 576, "moe_intermediate_size": 64},
        **{"n_routed_experts": 16, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
        **{"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 48, "kv_lora_rank": 16},
        **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32},
    ),
}


def scaled_down(folder, family, layers):
    config = type(SCALED[family])(**SCALED[family].to_diff_dict() | {"num_hidden_layers": layers})
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def scale_budgets(patch):
    for module in (schedule, memory):
        patch.setattr(module, "STREAMED_WEIGHTS", 2**25 // SCALE**2)
        patch.setattr(module, "STREAMED_ROWS", 2**13 // SCALE)
    patch.setattr(memory, "CHUNK_TOKENS", 512 // SCALE)


class FusedAttention(torch.autograd.Function):
    """Holds on the GPU what a fused kernel does. The simulator has none, and would keep every score."""

    @staticmethod
    def forward(ctx, options, *inputs):
        result = ATTENTION(*(each.cpu() for each in inputs), **options).transpose(1, 2).contiguous()
        ctx.options, result = options, result.to(inputs[0].device).transpose(1, 2)
        ctx.save_for_backward(*inputs, result)
        return result

    @staticmethod
    def backward(ctx, grad):
        inputs = [each.detach().cpu().requires_grad_() for each in ctx.saved_tensors[:3]]
        with torch.enable_grad():
            grads = torch.autograd.grad(ATTENTION(*inputs, **ctx.options), inputs, grad.cpu())
        return None, *(each.to(grad.device) for each in grads)


def peak_of(folder, job):
    """Return the GPU's peak until `prepare` ends, its peak in two steps, and whether any weight stays there."""
    os.environ["ACCELERATE_KT_EXPERT_DEVICE"] = job.kt_expert_device
    os.environ["ACCELERATE_KT_EXPERT_WEIGHT_FORMAT"] = job.kt_expert_weight_format or ""
    accelerator = Accelerator()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
    if job.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False}, offload=job.offload_activations)
    if job.chunked_loss:
        chunk_loss(model, 512 // SCALE)
    targets = {"target_modules": [], "target_parameters": jobs.STACKS}
    if job.mode == "frozen":
        targets = {"target_modules": r".*\.(self_attn|mlp|shared_experts)\.\w*proj\w*"}
    model = get_peft_model(model, LoraConfig(r=job.lora_rank, **targets))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    with pytest.MonkeyPatch.context() as patch:
        scale_budgets(patch)
        if simulated_cuda.device_count():
            attend = lambda *inputs, **options: FusedAttention.apply(options, *inputs)  # noqa: E731
            patch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
        model, optimizer = accelerator.prepare(model.train(), optimizer)
        loading = torch.cuda.max_memory_allocated() - before
        torch.cuda.reset_peak_memory_stats()
        ids = torch.randint(1000, (1, job.tokens), generator=torch.Generator().manual_seed(0)).to(accelerator.device)
        for _ in range(2):
            accelerator.backward(model(input_ids=ids, labels=ids, use_cache=False).loss)
            optimizer.step()
            optimizer.zero_grad()
    return loading, torch.cuda.max_memory_allocated() - before, any(p.is_cuda for p in model.parameters())


SAVING = {"gradient_checkpointing": True, "offload_activations": True, "chunked_loss": True, "kt_offload_dense": True}


@pytest.mark.parametrize("size", [1, 2])
def test_the_peak_is_the_embedding_the_head_and_three_layers_whatever_the_depth(offloading, tmp_path, size):
    job, loads, peaks = memory.Job(tokens=4, lora_rank=1, **SAVING), [], []
    for layers in (3, 9):
        loading, peak, holds_weights = offloading(size).run(
            peak_of, folder := scaled_down(tmp_path / str(layers), "qwen", layers), job
        )[0]
        assert not holds_weights
        peaks.append(peak)
        loads.append(loading)
    shape = shape_of(build(read_config(folder)))
    budget = 2 * (2 * shape.vocab_size * shape.hidden_size + 3 * shape.blocks[0].weights)
    assert peaks[1] <= 1.01 * peaks[0]
    assert loads[1] <= 1.01 * loads[0]
    # Several ranks gather the head through a buffer, which takes the embedding's place, from a shard on the GPU.
    shard = 0 if size == 1 else 2 * shape.vocab_size * shape.hidden_size / size
    assert peaks[1] <= budget + shard + job.tokens * shape.vocab_size * 12


@pytest.mark.parametrize("family", [pytest.param(name, marks=[pytest.mark.slow] * (name != "qwen")) for name in SCALED])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mode": "frozen", "chunked_loss": True},
        {"gradient_checkpointing": True, "kt_expert_device": "gpu"},
        {"gradient_checkpointing": True, "chunked_loss": True, "ranks": 2},
        SAVING,
        SAVING | {"mode": "frozen", "tokens": 128, "offload_activations": False},
        SAVING | {"kt_expert_device": "gpu", "kt_expert_weight_format": "nl4"},
        SAVING | {"kt_expert_device": "gpu", "ranks": 2},
    ],
    ids=lambda settings: "-".join(f"{name}={value}".removesuffix("=True") for name, value in settings.items()),
)
def test_the_estimate_is_within_15_percent(ranks, offloading, tmp_path, monkeypatch, family, settings):
    job, folder = memory.Job(**{"tokens": 8192 // SCALE, "lora_rank": 1} | settings), scaled_down(tmp_path, family, 4)
    pool = (offloading if job.kt_offload_dense else ranks)(job.ranks)
    results = pool.run(peak_of, folder, job)
    peak = max(max(peaks) for *peaks, _ in results)
    scale_budgets(monkeypatch)
    parts = memory.estimate(shape_of(build(read_config(folder))), job, has_gpu=True).gpu
    del parts["Python and libraries"]
    assert sum(parts.values()) == pytest.approx(peak, rel=0.15)


def losses_of_two_jobs(folder):
    records = []
    for _ in range(2):
        accelerator, model = Accelerator(), for_mode(load(folder), "qwen", "lora")
        records.append(train_prepared(accelerator, *accelerator.prepare(model, make_optimizer(model))))
        accelerator.end_training()
    return [record.losses for record in records]


def test_one_process_can_go_on_after_end_training(offloading, tmp_path):
    ((first, second),) = offloading(1).run(losses_of_two_jobs, save_checkpoint(tmp_path))
    assert first == second


def set_up_too_early():
    os.environ["ACCELERATE_USE_KT"] = "false"
    PartialState()
    accelerator = Accelerator(kt_config=KTransformersPlugin(enabled=True, kt_config={"kt_offload_dense": True}))
    with pytest.raises(ValueError, match=r"`kt_offload_dense` needs FSDP2.*launcher"):
        accelerator.prepare(torch.nn.Linear(2, 2))


def test_a_setting_that_comes_too_late_is_refused(ranks):
    ranks(1).run(set_up_too_early)
