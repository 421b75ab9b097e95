"""Where each value of a model's parameters lies in a checkpoint's files.

Transformers renames, stacks, joins and permutes tensors as it loads them. Its own conversions are run here on
positions in place of values, so whatever it would do at loading, each value is found, or put, in the same place.
"""

import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import EllipsisType, SimpleNamespace
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from accelerate_kt.loading.files import Tensors

if TYPE_CHECKING:
    from transformers.core_model_loading import WeightTransform

_CHUNK = 2**20  # values; few enough to stay in the cache
Rows = slice | EllipsisType
Positions = slice | Tensor


class NamedTensors(Protocol):
    """A checkpoint's tensors, with its name for messages."""

    @property
    def name(self) -> str: ...

    @property
    def tensors(self) -> Tensors: ...


Base = TypeVar("Base", bound=NamedTensors)


class Part(NamedTuple):
    """Values that a parameter and a stored tensor have in common.

    `parameter[rows].flatten()[positions]` is `stored[stored_rows].flatten()[stored_positions]`.
    """

    parameter: str
    rows: Rows
    stored_rows: Rows
    positions: Positions = slice(None)
    stored_positions: Positions = slice(None)


@dataclass(eq=False)
class _Group:
    """Stored tensors that one conversion takes together."""

    converter: WeightConverter
    name: str  # of its first parameter
    keys: dict[str, list[str]] = field(default_factory=dict)  # by the pattern that they match

    @property
    def parameters(self) -> list[str]:
        first = self.converter.target_patterns[0]
        return [self.name.replace(first, pattern) for pattern in self.converter.target_patterns]


class Layout(Generic[Base]):
    """The map between a model's parameters and the tensors of its checkpoint, `base`, whose names are called keys.

    `remedy` ends the error for a conversion that cannot be followed. `transforms` default to Transformers' for `model`.
    """

    def __init__(
        self, base: Base, model: nn.Module, remedy: str = "", transforms: "Sequence[WeightTransform] | None" = None
    ) -> None:
        self.base, self.model, self._remedy = base, model, remedy
        self.state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self.keys: dict[str, list[str]] = defaultdict(list)  # by parameter
        self.ties: dict[int, list[str]] = {}  # the names of each parameter
        for name, value in self.state.items():
            self.ties.setdefault(id(value), []).append(name)
        self._renamed: dict[str, str] = {}
        self._groups: dict[str, _Group] = {}
        self._places: dict[str, tuple[str, int]] = {}  # a key's pattern, and its number among those that match it
        if transforms is None:
            transforms = get_model_conversion_mapping(model) if isinstance(model, PreTrainedModel) else []
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        prefix, groups = getattr(model, "base_model_prefix", None), dict[str, _Group]()
        for key in sorted(base.tensors, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, self.state)
            if name not in self.state:
                name, pattern = key, None
            if pattern is not None:
                group = self._groups[key] = groups.setdefault(name, _Group(by_pattern[pattern], name))
                group.keys.setdefault(pattern, []).append(key)
                self._places[key] = pattern, len(group.keys[pattern]) - 1
            elif name in self.state:
                self._renamed[key] = name
            for parameter in self.parameters_in(key):
                self.keys[parameter].append(key)
        self.keys = dict(self.keys)
        self._traced = functools.lru_cache(2)(self._trace_once)
        self._is_by_expert = functools.cache(self._holds_alike_experts)
        self._by_expert: dict[tuple[object, ...], tuple[_Group, dict[str, list[Part]]]] = {}

    def parameters_in(self, key: str) -> list[str]:
        """Return the parameters that a stored tensor feeds, which are none if the model does not load it."""
        if key in self._groups:
            return self._groups[key].parameters
        return [self._renamed[key]] if key in self._renamed else []

    def keys_of(self, parameter: str) -> list[str]:
        """Return the stored tensors that make up a parameter. A tied one may be stored under another name."""
        tied = self.ties.get(id(self.state.get(parameter)), [])
        return next((self.keys[name] for name in (parameter, *tied) if name in self.keys), [])

    def stored_name(self, parameter: str) -> str | None:
        """Return the key of a parameter that is stored just as the model has it, and None for any other."""
        return next((key for key in self.keys_of(parameter) if key in self._renamed), None)

    def parts(self, key: str) -> Iterator[Part]:
        """Yield where a stored tensor's values go, in small parts where that is possible: an expert, or some rows."""
        if (group := self._groups.get(key)) is None:
            for name in self.parameters_in(key):
                shape = self.state[name].shape
                self.require_shape(name, self.base.tensors[key].shape, shape)
                step = max(_CHUNK // max(shape[1:].numel(), 1), 1)
                for rows in [slice(top, top + step) for top in range(0, shape[0], step)] if shape else [...]:
                    yield Part(name, rows, rows)
            return
        pattern, number = self._places[key]
        if not self._is_by_expert(group):
            yield from self._traced(group)[key]
        elif len(self.base.tensors[key].shape) < 3:
            rows = slice(number, number + 1)
            yield from (part._replace(rows=rows) for part in self._traced(group)[group.keys[pattern][0]])
        else:
            for expert, part in itertools.product(range(len(self.state[group.name])), self._traced(group)[key]):
                yield part._replace(rows=slice(expert, expert + 1), stored_rows=slice(expert, expert + 1))

    def read(self, parameter: str) -> Tensor:
        """Read a whole parameter, as Transformers would load it."""
        keys = self.keys_of(parameter)
        if key := self.stored_name(parameter):
            self.require_shape(parameter, self.base.tensors[key].shape, self.state[parameter].shape)
            return self.base.tensors[key].read()
        value = torch.empty(self.state[parameter].shape, dtype=self.base.tensors[keys[0]].dtype)
        for key in keys:
            stored = self.base.tensors[key].read()
            for part in self.parts(key):
                if self.state[part.parameter] is self.state[parameter]:
                    values = stored[part.stored_rows].flatten()[part.stored_positions]
                    value[part.rows].view(-1)[part.positions] = values
        return value

    def _holds_alike_experts(self, group: _Group) -> bool:
        """Whether one expert can be traced for all. A whole layer's positions would take four times its own memory."""
        shapes = [self.state[name].shape for name in group.parameters]
        are_alike = all(len({self.base.tensors[key].shape for key in keys}) == 1 for keys in group.keys.values())
        if any(len(shape) != 3 for shape in shapes) or not are_alike:
            return False
        firsts = [(self.base.tensors[keys[0]].shape, len(keys)) for keys in group.keys.values()]
        counts = {
            count if len(shape) == 2 else shape[0] if len(shape) == 3 and count == 1 else 0 for shape, count in firsts
        }
        return len(counts | {shape[0] for shape in shapes}) == 1

    def _trace_once(self, group: _Group) -> dict[str, list[Part]]:
        """Trace a group, or reuse the trace of an earlier layer whose experts are converted alike."""
        if not self._is_by_expert(group):
            return self._trace(group)
        stored = [(pattern, self.base.tensors[keys[0]].shape) for pattern, keys in group.keys.items()]
        kind = id(group.converter), *stored, *(self.state[name].shape for name in group.parameters)
        if kind not in self._by_expert:
            self._by_expert[kind] = group, self._trace(group)
        first, traced = self._by_expert[kind]
        names = dict(zip(first.parameters, group.parameters, strict=True))
        return {
            keys[0]: [part._replace(parameter=names[part.parameter]) for part in traced[first.keys[pattern][0]]]
            for pattern, keys in group.keys.items()
        }

    def _trace(self, group: _Group) -> dict[str, list[Part]]:
        """Run the group's conversion on positions, and return the parts of each stored tensor."""
        rows: Rows = slice(1) if self._is_by_expert(group) else ...
        converter, spans, count = copy.deepcopy(group.converter), {}, 0
        for pattern, keys in group.keys.items():
            for key in keys if rows is ... else keys[:1]:
                shape = self.base.tensors[key].shape
                shape = shape if rows is ... or len(shape) < 3 else torch.Size([1, *shape[1:]])
                spans[key] = range(count, count := count + shape.numel())
                positions = torch.arange(spans[key].start, count).view(shape)
                converter.add_tensor(group.name, key, pattern, positions)  # type: ignore[arg-type]
        model = SimpleNamespace(get_parameter=lambda name: self.state[name][rows])
        try:
            results = converter.convert(group.name, model=model, config=self.model.config)
        except Exception as error:
            raise self._untraceable(group) from error
        parts: dict[str, list[Part]] = {key: [] for key in spans}
        for name in group.parameters:
            origins = results[name][0] if isinstance(results.get(name), list) else results.get(name)
            if origins is None or origins.dtype != torch.int64 or torch.bincount(origins.flatten()).max() > 1:
                raise self._untraceable(group)
            self.require_shape(name, origins.shape, self.state[name][rows].shape)
            origins = origins.flatten()
            for key, span in spans.items():
                if len(found := torch.nonzero((origins >= span.start) & (origins < span.stop)).flatten()):
                    parts[key].append(Part(name, ..., ..., _as_slice(found), _as_slice(origins[found] - span.start)))
        return parts

    def require_shape(self, name: str, stored: torch.Size, wanted: torch.Size) -> None:
        """Raise if the files and the model disagree on a parameter's shape."""
        if stored != wanted:
            raise ValueError(
                f"The files of {self.base.name} give `{name}` the shape {list(stored)}, and its config.json gives it "
                f"{list(wanted)}. Give a model that Transformers can load."
            )

    def _untraceable(self, group: _Group) -> ValueError:
        return ValueError(
            f"Transformers builds `{group.name}` from the files of {self.base.name} in a way that cannot be undone "
            f"here. {self._remedy}"
        )


def _as_slice(positions: Tensor) -> Positions:
    """Return consecutive positions as a slice, which needs no gathering. Most are consecutive."""
    return slice(int(positions[0]), int(positions[-1]) + 1) if (positions.diff() == 1).all() else positions
