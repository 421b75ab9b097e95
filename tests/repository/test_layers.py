"""A package imports only from the layers below it."""

import ast

import pytest

from helpers.commands import ROOT

PACKAGE = ROOT / "src" / "accelerate_kt"
# From the top down. Packages on one line do not import each other. docs/architecture.md shows the same order.
LAYERS = [
    ["__init__"],
    ["cli"],
    ["patches"],
    ["prepare"],
    ["checkpoint"],
    ["optim"],
    ["fsdp2"],
    ["watchdog", "loading", "bnb", "context_parallel", "chunked_loss"],
    ["kt_kernel"],
    ["moe"],
    ["moe.layers"],
    ["moe.ops"],
    ["moe.parallel"],
    ["moe.weights"],
    ["kernels"],
    ["quantization", "distributed"],
    ["config"],
    ["patches.instances"],
    ["patching"],
    ["utils"],
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}


def package_of(module):
    """The longest name in `LAYERS` that a module's name, without `accelerate_kt.`, starts with."""
    found = [package for package in DEPTH if f"{module}.".startswith(f"{package}.")]
    assert found, f"`{module}` is in no layer. Move it into a package, or add its package to LAYERS."
    return max(found, key=len)


def imports_in(node):
    """Those inside functions too, which is where a cycle hides, but not those that only annotations use."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "Use an absolute import."
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child)


def upward_imports(module, source):
    own = package_of(module)
    ours = [name.partition(".")[2] for name in imports_in(ast.parse(source)) if name.startswith("accelerate_kt.")]
    return [
        f"{module} imports {name}" for name in ours if package_of(name) != own and DEPTH[package_of(name)] <= DEPTH[own]
    ]


def test_imports_point_down():
    modules = {".".join(file.relative_to(PACKAGE).with_suffix("").parts): file for file in PACKAGE.rglob("*.py")}
    assert set(map(package_of, modules)) == set(DEPTH)
    wrong = [each for module, file in modules.items() for each in upward_imports(module, file.read_text("utf-8"))]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    "source",
    [
        "import accelerate_kt.prepare.steps",
        "def f():\n    from accelerate_kt.moe import attach",
        "from accelerate_kt import cli",
    ],
)
def test_an_upward_import_is_found(source):
    assert len(upward_imports("moe.ops.mlp", source)) == 1
