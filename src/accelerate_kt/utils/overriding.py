"""Changes another object's settings for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def overridden(owner: object, /, **values: object) -> Iterator[None]:
    """Set attributes inside the block, and restore them after it. For methods, see `InstancePatch`."""
    given = {name: getattr(owner, name) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in given.items():
            setattr(owner, name, value)
