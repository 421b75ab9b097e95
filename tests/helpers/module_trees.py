"""Small module trees, and ways to wrap them at random."""

import torch
from torch import nn


class Node(nn.Module):
    """A layer with a weight of its own, which runs its children in turn."""

    def __init__(self, **children):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([0.9]))
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        for child in self._modules.values():
            x = child(x)
        return x * self.scale


class Shell(nn.Module):
    """A wrapper from some other library."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def random_tree(generator):
    """Some children are shared between parents, and some are called `module`."""
    modules = [nn.Linear(2, 2) for _ in range(3)]
    for _ in range(generator.randint(1, 6)):
        names = generator.sample(["module", "first", "second", "third"], generator.randint(1, 3))
        children = {name: generator.choice(modules) for name in names}
        modules.append(Node(**children) if generator.random() < 0.7 else nn.Sequential(*children.values()))
    return modules[-1]


def wrap_at_random(model, wrappers, generator):
    """Wraps in place, as FSDP's automatic wrapping does, and returns the outermost wrapper."""

    def wrap(module):
        for wrapper in generator.sample(wrappers, generator.randint(0, 2)):
            module = wrapper(module)
        return module

    for parent in list(model.modules())[::-1]:
        for name, child in list(parent._modules.items()):
            setattr(parent, name, wrap(child))
    return wrap(model)


def layout(model):
    """Each module's path and class, and which modules are one object."""
    numbers = {}
    return [
        (path, type(module), numbers.setdefault(id(module), len(numbers)))
        for path, module in model.named_modules(remove_duplicate=False)
    ]
