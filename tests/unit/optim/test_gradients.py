"""Less usual ways to a gradient give what one plain PyTorch process gives, or an error."""

import copy
import functools

import peft
import pytest
import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.utils.checkpoint import checkpoint

from accelerate_kt.optim.clipping import clip_norm
from helpers.models import WIDTH, Mlp, StackedExperts, build
from helpers.training import batch, gradients, make_accelerator


def gradients_of(make_model, loss_of, is_plain=False, **options):
    """`loss_of(model, ids)` gets this rank's part of one batch."""
    if is_plain:
        loss_of(model := make_model(), batch(0)).backward()
        return gradients(model)
    accelerator = make_accelerator(**options)
    model = accelerator.prepare(make_model())
    accelerator.backward(loss_of(model, batch(0).chunk(accelerator.num_processes)[accelerator.process_index]))
    return gradients(model)


def assert_same_gradients(pool, make_model, loss_of, **options):
    expected = gradients_of(make_model, loss_of, is_plain=True)
    actual = {
        name: grad for own in pool.run(gradients_of, make_model, loss_of, **options) for name, grad in own.items()
    }
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-5)


def usual_loss(model, ids):
    return model(input_ids=ids, labels=ids)["loss"]


def rerouting(mode, checkpointing):
    """The last layer's replay sends some tokens of the batch's first row, which is rank 0's, to other experts."""
    model = build("qwen", mode, checkpointing=checkpointing).train()
    model.set_experts_implementation("grouped_mm" if mode == "full" else "batched_mm")  # which stock can replay

    def reroute(router, args, output):
        logits, weights, chosen = output
        if torch._C._current_graph_task_id() != -1 and not (
            torch.distributed.is_initialized() and torch.distributed.get_rank()
        ):
            chosen = torch.cat([torch.tensor([[0, 1], [2, 3], [1, 0], [0, 1]]), chosen[4:]])
        return logits, weights, chosen

    model.get_submodule(
        next(name for name, _ in model.named_modules() if name.endswith("1.mlp.gate"))
    ).register_forward_hook(reroute)
    return model


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("mode", "checkpointing"), [("full", "non-reentrant"), ("lora", "non-reentrant"), ("full", "reentrant")]
)
def test_a_replay_that_routes_differently_gives_stocks_gradients(ranks, mode, checkpointing, size):
    assert_same_gradients(ranks(size), functools.partial(rerouting, mode, checkpointing), usual_loss)


def routed_tokens():
    torch.manual_seed(0)
    return torch.randn(9, WIDTH, requires_grad=True), torch.randint(4, (9, 2)), torch.rand(9, 2)


def test_another_librarys_replay_that_routes_differently_is_refused():
    experts, (tokens, topk_ids, weights), saved = make_accelerator().prepare(StackedExperts(4)), routed_tokens(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or len(saved) - 1, lambda at: saved[at]):
        first = experts(tokens, topk_ids, weights)
        saved.clear()
        experts(tokens, topk_ids.flip(0), weights)
    with pytest.raises(RuntimeError, match="routed its tokens differently"):
        first.sum().backward()


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("kind", ["grouped", "module_list"])
def test_the_caller_may_overwrite_the_experts_inputs(kind, is_checkpointed):
    def gradient(model):
        def block(x):
            h, scales = x * 1, weights.clone()
            h += model.experts(h, topk_ids, scales) if kind == "grouped" else model.experts[0](h)
            scales.zero_()
            return h.square()

        outputs = checkpoint(block, tokens, use_reentrant=False) if is_checkpointed else block(tokens)
        return torch.autograd.grad(outputs.sum(), tokens)

    class Gathering(StackedExperts):
        def forward(self, x, index, weights):
            return super().forward(x.clone(), index, weights.clone())

    tokens, topk_ids, weights = routed_tokens()
    experts = Gathering(4) if kind == "grouped" else nn.ModuleList([Mlp(), Mlp()])
    plain = nn.ModuleDict({"experts": experts}).requires_grad_(False)
    torch.testing.assert_close(gradient(make_accelerator().prepare(copy.deepcopy(plain))), gradient(plain))


def reading_the_head(gather):
    """As TRL's trainers do."""

    def forward(input_ids):
        head = model.lm_head.weight
        assert isinstance(head, DTensor) == isinstance(model, FSDPModule)
        return F.linear(model.model(input_ids)[0], gather(head) if isinstance(head, DTensor) else head)

    model = build("qwen")
    model.forward = forward
    return model


def loss_of_logits(model, ids):
    return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())


def by_full_tensor(weight):
    return weight.full_tensor()


def by_redistribute(weight):
    return weight.double().redistribute(placements=[Replicate()]).to_local().float()


HEAD_ALONE = {"transformer_cls_names_to_wrap": ["Linear"]}


@pytest.mark.parametrize("gather", [by_full_tensor, by_redistribute])
def test_a_head_that_is_read_and_never_called(ranks, gather):
    assert_same_gradients(ranks(2), functools.partial(reading_the_head, gather), loss_of_logits, fsdp=HEAD_ALONE)


def multiply_by_the_sharded_head():
    head = make_accelerator(fsdp=HEAD_ALONE).prepare(build("qwen")).lm_head.weight
    hidden = torch.ones(2, 3, head.shape[1])
    if torch.distributed.get_rank() == 0:  # alone, so any collective would hang
        for product in (F.linear, lambda h, weight: h @ weight.T):
            for mode in (torch.enable_grad, torch.inference_mode):
                with mode(), pytest.raises(RuntimeError, match=r"sharded between ranks.*full_tensor\(\)"):
                    product(hidden, head)
    (head @ head.T).sum().full_tensor().backward()
    whole = head.detach().full_tensor().requires_grad_()
    (whole @ whole.T).sum().backward()
    torch.testing.assert_close(head.grad.full_tensor(), whole.grad)


def test_a_product_with_a_sharded_weight_names_the_remedy(ranks):
    ranks(2).run(multiply_by_the_sharded_head)


def loss_that_reads_parameters(model, ids):
    """One term depends on the batch, and one is the same on every rank."""
    block = model.layers[1]
    read = [block.router.weight, block.experts.down_proj]
    router, experts, penalty = (
        t.full_tensor() if isinstance(t, DTensor) else t for t in (*read, read[0].square().sum())
    )
    return usual_loss(model, ids) + router[ids % 4].square().mean() + experts[ids % 4].square().mean() + penalty


def test_parameters_that_are_both_read_and_called(ranks):
    assert_same_gradients(ranks(2), functools.partial(build, "grouped"), loss_that_reads_parameters)


def mask(grad):
    return grad * (torch.arange(grad.numel()).view_as(grad) % 3)


def masked(kind, mode):
    model = build(kind, mode, experts=5)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.register_hook(mask)
        parameter.register_hook(torch.zeros_like).remove()
    return model


@pytest.mark.parametrize(
    ("kind", "mode", "size"),
    [("grouped", "full", 1), ("grouped", "full", 2), ("qwen", "lora", 2), ("module_list", "full", 2)],
)
def test_gradient_hooks_from_before_prepare(ranks, kind, mode, size):
    assert_same_gradients(ranks(size), functools.partial(masked, kind, mode), usual_loss)


def hook_late(model, ids):
    model.layers[0].router.weight.register_hook(mask)
    return usual_loss(model, ids)


def watched_by_rank_0():
    model = build("grouped")
    if not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        model.layers[0].experts.down_proj.register_hook(lambda grad: None)
    return model


def test_gradient_hooks_on_one_rank_and_after_prepare(ranks):
    assert_same_gradients(ranks(2), watched_by_rank_0, hook_late)


def hook_after_accumulation():
    model = build("grouped")
    if torch.distributed.get_rank():
        model.layers[1].experts.down_proj.register_post_accumulate_grad_hook(print)
    with pytest.raises(
        (ValueError, RuntimeError), match=r"`layers\.1\.experts\.down_proj` has a hook.*after `prepare`"
    ):
        make_accelerator().prepare(model)


def test_a_hook_that_needs_the_replaced_parameter_is_refused_by_name(ranks):
    ranks(2).run(hook_after_accumulation)


@pytest.mark.parametrize("norm_type", [1, 2, torch.inf])
def test_the_norm_of_a_large_gradient(norm_type):
    """torch's own 2-norm of it is off by more than 1e-3."""
    make_accelerator().prepare(StackedExperts(4))
    matrix = torch.randn(1001, 1021, generator=torch.Generator().manual_seed(0))
    parameter = nn.Parameter(torch.empty(()).expand(32, 1021, 1001))
    parameter.grad = matrix.repeat(32, 1, 1).mT
    exact = float(matrix.double().norm(norm_type)) * 32 ** (1 / norm_type)
    assert clip_norm([parameter], torch.inf, norm_type, None).item() == pytest.approx(exact, rel=1e-5)
    assert nn.utils.clip_grad_norm_(parameter, torch.inf, norm_type).item() == pytest.approx(exact, rel=1e-5)


def clipped_in_two_steps(kind, is_plain=False):
    accelerator = None if is_plain else make_accelerator()
    model = build(kind) if is_plain else accelerator.prepare(build(kind))
    usual_loss(model, batch(0) if is_plain else batch(0).chunk(2)[accelerator.process_index]).backward()
    grads = [p.grad.detach() for p in model.parameters() if p.grad is not None]
    norms = [get_total_norm(grads), get_total_norm(grads, torch.inf), get_total_norm(model.parameters())]
    if kind == "module_list" and not is_plain:
        with pytest.raises(ValueError, match="not copies"):
            get_total_norm([grad.clone() for grad in grads])
    clip_grads_with_norm_(model.parameters(), 0.1, norms[0])
    return norms, gradients(model)


@pytest.mark.parametrize("kind", ["grouped", "module_list"])
def test_get_total_norm_and_clip_grads_with_norm(ranks, kind):
    norms, grads = clipped_in_two_steps(kind, is_plain=True)
    (first, own), (second, others) = ranks(2).run(clipped_in_two_steps, kind)
    torch.testing.assert_close([first, second, own | others], [norms, norms, grads])


@pytest.mark.parametrize("kind", ["grouped", "module_list"])
def test_second_derivatives_and_jvp_are_refused(kind):
    block, x = make_accelerator().prepare(build(kind)).layers[0], torch.randn(1, 6, WIDTH, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"no second derivatives.*KT off"):
        torch.autograd.grad(block(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.functional.jvp(block, x, x)
    with pytest.raises(NotImplementedError, match="jvp"), torch.autograd.forward_ad.dual_level():
        block(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))


TRACERS = {"make_fx": lambda module, inputs: make_fx(module)(*inputs)}
if hasattr(torch.jit, "trace"):  # torch 2.16 has none
    TRACERS["jit"] = torch.jit.trace


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
@pytest.mark.parametrize("kind", ["grouped", "module_list"])
def test_tracing_is_refused(kind, trace):
    experts = make_accelerator().prepare(build(kind, "frozen")).layers[0].experts
    with pytest.raises(RuntimeError, match="cannot be traced"):
        trace(*((experts, routed_tokens()) if kind == "grouped" else (experts[0], routed_tokens()[:1])))


def rename_the_flag(wrappers, patch):
    for wrapper in wrappers:
        wrapper._is_swapped = vars(wrapper).pop("_did_swap_in_out_features")


def lay_factors_out_otherwise(wrappers, patch):
    def factors(self, adapter, original=ParamWrapper.get_delta_factors):
        left, right, scaling = original(self, adapter)
        return left.flip(0), right, scaling

    patch.setattr(ParamWrapper, "get_delta_factors", factors)


def bypass_our_method(wrappers, patch):
    def forward(self, *args):
        with ParamWrapper._activate_lora(self, self.active_adapters):
            return self.base_layer(*args)

    patch.setattr(ParamWrapper, "forward", forward)


@pytest.mark.parametrize("change", [rename_the_flag, lay_factors_out_otherwise, bypass_our_method])
def test_a_peft_that_computes_something_else_is_refused(monkeypatch, change):
    model = build("qwen", "lora")
    change([module for module in model.modules() if isinstance(module, ParamWrapper)], monkeypatch)
    with pytest.raises(RuntimeError, match=rf"With PEFT {peft.__version__}, LoRA on `.*experts\.\w+` does not compute"):
        make_accelerator().prepare(model)
