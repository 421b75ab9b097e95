"""Unwrapping in one process. `DataParallel` is the real wrapper that needs no process group."""

import pickle
import random
import sys
import threading
from collections import OrderedDict

import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import compile_regions, extract_model_from_parallel
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import DataParallel
from torch.testing import assert_close

from helpers.module_trees import Node, Shell, layout, random_tree, wrap_at_random

X = torch.ones(3, 2)


def unwrap(model, **options):
    return extract_model_from_parallel(model, recursive=True, **options)


def compiled(module):
    return torch.compile(module, backend="eager")


def linear():
    return nn.Linear(2, 2)


@pytest.mark.parametrize("seed", range(40))
def test_random_trees_with_random_wrappers_unwrap_to_the_original(seed):
    generator = random.Random(seed)
    model = random_tree(generator)
    original, tensors, output = layout(model), model.state_dict(keep_vars=True), model(X)
    assert unwrap(model, keep_fp32_wrapper=False, keep_torch_compile=False) is model

    live = wrap_at_random(model, [DataParallel, Shell, compiled], generator)
    wrapped = layout(live)
    result = unwrap(live, keep_torch_compile=False)

    assert layout(result) == original
    assert [(key, id(value)) for key, value in result.state_dict(keep_vars=True).items()] == [
        (key, id(value)) for key, value in tensors.items()
    ]
    assert_close(result(X), output)
    assert layout(live) == wrapped


def with_attribute(module, name, value):
    setattr(module, name, value)
    return module


def shell_with_buffer():
    shell = Shell(linear())
    shell.register_buffer("scale", torch.ones(()), persistent=False)
    return shell


NOT_WRAPPERS = {
    "another child": lambda: with_attribute(Shell(linear()), "other", linear()),
    "a parameter": lambda: with_attribute(Shell(linear()), "scale", nn.Parameter(torch.ones(()))),
    "a buffer": shell_with_buffer,
    "a plain tensor": lambda: with_attribute(Shell(linear()), "scale", torch.ones(())),
    "None": lambda: Shell(None),
    "an emptied child": lambda: with_attribute(Shell(linear()), "module", None),
    "a string": lambda: Shell("attention"),
    "ModuleDict": lambda: nn.ModuleDict({"module": linear()}),
    "Sequential": lambda: nn.Sequential(OrderedDict(module=linear())),
}
if hasattr(torch.jit, "trace"):  # torch 2.16 has none
    NOT_WRAPPERS["TorchScript"] = lambda: torch.jit.trace(nn.Sequential(Shell(linear())), X)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("kind", NOT_WRAPPERS)
def test_the_name_module_does_not_make_a_wrapper(kind):
    layer = NOT_WRAPPERS[kind]()
    assert unwrap(layer) is layer
    assert unwrap(Node(layer=DataParallel(layer))).layer is layer


def test_lora_weights_beside_a_child_called_module_are_kept():
    model = get_peft_model(Node(layer=Node(module=linear(), other=linear())), LoraConfig(target_modules=["other"]))
    keys = list(model.state_dict())
    assert any("lora_A" in key for key in keys)
    model.base_model.model.layer = DataParallel(model.base_model.model.layer)
    assert list(unwrap(DataParallel(model)).state_dict()) == keys


def test_a_child_under_two_names_is_unwrapped_under_both_and_stays_one_object():
    shared = DataParallel(Node(inner=DataParallel(linear())))
    result = unwrap(Node(first=shared, second=shared, third=Shell(shared.module)))
    assert result.first is result.second is result.third
    assert type(result.first.inner) is nn.Linear


@pytest.mark.parametrize("name", ["parent", "module"])
def test_a_child_may_refer_to_its_parent(name):
    parent = Node(child=nn.Module(), layer=DataParallel(linear()))
    setattr(parent.child, name, parent)
    result = unwrap(DataParallel(parent))
    assert type(result.child) is nn.Module
    assert getattr(result.child, name) is result
    assert type(result.layer) is nn.Linear


def count_calls(function, *args):
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return calls


SHAPES = {
    "shared subtrees": lambda below: Node(left=Shell(below), right=Shell(below)),
    "one long branch": lambda below: Node(only=Shell(below)),
    "wrappers on wrappers": Shell,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_work_is_linear_and_depth_is_unlimited(shape):
    def work(depth):
        model = linear()
        for _ in range(depth):
            model = SHAPES[shape](model)
        return count_calls(unwrap, model)

    assert work(1200) < 4.1 * work(300)


def test_only_the_path_to_a_wrapper_is_copied_and_never_deeply():
    model = Node(plain=Node(layer=linear()), wrapped=DataParallel(linear()))
    model.group = threading.Lock()  # like a process group, it cannot be copied
    result = unwrap(model)
    assert result.plain is model.plain
    assert result.wrapped is model.wrapped.module
    assert result.group is model.group


def test_tensors_replaced_later_are_seen_by_both():
    model = Node(layer=DataParallel(linear()))
    result = unwrap(model)
    model.scale = nn.Parameter(torch.zeros(()))
    assert result.scale is model.scale


def with_autocast(module):
    return Accelerator(cpu=True, mixed_precision="bf16").prepare(module)


def with_hook(module):
    return add_hook_to_module(module, ModelHook())


def compiled_in_place(module):
    module.compile(backend="eager")
    return module


@pytest.mark.parametrize("install", [with_autocast, with_hook, compiled_in_place])
def test_a_forward_set_on_the_instance_runs_the_unwrapped_children(install):
    model, calls = Node(layer=DataParallel(linear())), []
    model.layer.register_forward_pre_hook(lambda *_: calls.append("wrapper"))
    unwrap(install(model))(X)
    assert calls == []


@pytest.mark.parametrize("hooked", [False, True])
def test_autocast_is_removed_at_every_depth_and_the_live_model_keeps_it(hooked):
    torch.manual_seed(0)
    model = Node(block=Node(layer=with_hook(linear()) if hooked else linear()))
    exact = model(X)
    with_autocast(model.block.layer)
    live = DataParallel(with_autocast(model))
    rounded = live(X)
    assert not torch.equal(rounded, exact)

    assert torch.equal(unwrap(live)(X), rounded)
    result = unwrap(live, keep_fp32_wrapper=False)
    assert torch.equal(result(X), exact)
    assert torch.equal(live(X), rounded)
    if not hooked:
        assert torch.equal(pickle.loads(pickle.dumps(result))(X), exact)


def test_a_forward_that_replaced_autocasts_is_kept():
    model = with_autocast(linear())
    model.forward = torch.neg
    assert_close(unwrap(model, keep_fp32_wrapper=False)(X), -X)


def graphs_compiled_by(model, graphs):
    torch.compiler.reset()
    graphs.clear()
    model(X)
    return len(graphs)


@pytest.mark.parametrize("in_place", [False, True])
def test_inner_compile_is_kept_unless_asked(in_place):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    block = Node(layer=linear())
    if in_place:
        block.compile(backend=backend)
        live = Node(block=DataParallel(block))
    else:
        live = Node(block=torch.compile(Shell(block), backend=backend))
    assert graphs_compiled_by(unwrap(live), graphs) == 1
    assert not any("module" in key for key in unwrap(live).state_dict())
    assert graphs_compiled_by(unwrap(live, keep_torch_compile=False), graphs) == 0
    assert graphs_compiled_by(live, graphs) == 1


def test_regional_compile_is_removed():
    model = Node(layers=nn.ModuleList([linear(), linear()]), head=linear())
    live = compile_regions(model, backend="eager")
    assert unwrap(live) is live
    assert unwrap(Node(model=DataParallel(live)), keep_torch_compile=False).model is model


@pytest.mark.parametrize("recursive", [False, True])
def test_a_compiled_model_keeps_its_wrapper(recursive):
    model = linear()
    wrapper = DataParallel(model)
    live = compiled(wrapper)
    assert extract_model_from_parallel(live, recursive=recursive)._orig_mod is model
    assert extract_model_from_parallel(live, keep_torch_compile=False, recursive=recursive) is model
    assert live._orig_mod is wrapper
    bare = compiled(model)
    assert extract_model_from_parallel(bare, recursive=recursive) is bare


def test_without_recursive_only_the_outside_changes_and_autocast_goes_in_place():
    model = with_autocast(Node(layer=DataParallel(linear())))
    assert extract_model_from_parallel(DataParallel(model), False) is model
    assert type(model.layer) is DataParallel
    assert "_original_forward" not in vars(model)


def test_the_accelerators_method_takes_recursive():
    model = Node(layer=compiled(DataParallel(linear())))
    accelerator = Accelerator(cpu=True)
    assert accelerator.unwrap_model(model) is model
    assert type(accelerator.unwrap_model(model, True, False, recursive=True).layer) is nn.Linear
