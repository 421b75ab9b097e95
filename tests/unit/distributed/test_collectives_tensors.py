"""`gather`, `broadcast`, `pad_across_processes` and `gather_for_metrics` on awkward tensors, on gloo ranks."""

from collections import namedtuple

import pytest
import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import broadcast, gather, pad_across_processes
from accelerate.utils.operations import CannotPadNestedTensorWarning, DistributedOperationException
from torch.testing import assert_close

from helpers.traffic import Traffic

Pair = namedtuple("Pair", "first second")


def numbers(rank, *shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape) + 100 * rank


TENSORS = {
    "every other": lambda rank: numbers(rank, 6)[::2],
    "column": lambda rank: numbers(rank, 3, 4)[:, 1],
    "transposed on one rank": lambda rank: numbers(rank, 2, 3).T if rank else numbers(rank, 3, 2),
    "channels last": lambda rank: numbers(rank, 2, 3, 2, 2).to(memory_format=torch.channels_last),
    "expanded": lambda rank: numbers(rank, 1).expand(4),
    "lazily negated": lambda rank: (numbers(rank, 1) * 1j).conj().imag,
    "bool": lambda rank: (numbers(rank, 6) % 3 == 0)[::2],
    "bfloat16": lambda rank: numbers(rank, 2, 2).bfloat16().T,
    "no rows": lambda rank: torch.empty(0, 3),
    "no columns": lambda rank: torch.empty(2, 0, dtype=torch.bool),
    "scalar": lambda rank: torch.tensor(rank),
}


def nest(tensor):
    return {"list": [tensor, (tensor.clone(),)], "pair": Pair(tensor.clone(), {}), "none": []}


def gather_and_broadcast(kind):
    accelerator = Accelerator()
    rank, make = accelerator.process_index, TENSORS[kind]
    joined = torch.cat([torch.atleast_1d(make(other)) for other in range(2)])
    for collective in (gather, accelerator.gather_for_metrics):
        assert_close(collective(make(rank)), joined)
        assert_close(collective(nest(make(rank))), nest(joined))
    for source in range(2):
        assert_close(broadcast(make(rank), source), make(source))
        result = broadcast(nest(make(rank)), from_process=source)
        assert_close(result, nest(make(source)))
        assert isinstance(result["pair"], Pair)
    assert_close(pad_across_processes(nest(make(rank))), nest(make(rank)))


@pytest.mark.parametrize("kind", TENSORS)
def test_every_collective_keeps_values_and_type(ranks, kind):
    ranks(2).run(gather_and_broadcast, kind)


def broadcast_in_place():
    rank = PartialState(cpu=True).process_index
    whole = numbers(rank, 6)
    view = whole[::2]
    assert broadcast(view) is view
    weight = torch.nn.Parameter(numbers(rank, 2, 3).T)
    with torch.inference_mode():
        output = numbers(rank, 2, 3).T
    broadcast([weight, output])
    assert_close([weight.data, output], [numbers(0, 2, 3).T] * 2)
    return whole.tolist()


def test_broadcast_writes_into_a_view_and_nowhere_beside_it(ranks):
    assert ranks(2).run(broadcast_in_place) == [[0, 1, 2, 3, 4, 5], [0, 101, 2, 103, 4, 105]]


def gather_empty_without_gloos_branch():
    PartialState(cpu=True).backend = "neuron"
    return [gather(torch.empty(shape)).shape for shape in [(0,), (0, 3), (2, 0)]]


def test_empty_tensors_gather_on_other_backends(ranks):
    assert ranks(2).run(gather_empty_without_gloos_branch)[0] == [(0,), (0, 3), (4, 0)]


def send_dictionaries_in_different_orders():
    accelerator = Accelerator()
    rank = accelerator.process_index
    keys = ["ba", "ab"][rank]

    def data():
        return {key: torch.full((1,), ord(key) + 10 * rank) for key in keys}

    for collective in (gather, accelerator.gather_for_metrics):
        assert list(collective(data())) == list(keys)
        assert_close(collective(data()), {"a": torch.tensor([97, 107]), "b": torch.tensor([98, 108])})
    assert_close(broadcast(data()), {"a": torch.tensor([97]), "b": torch.tensor([98])})
    padded = pad_across_processes({key: torch.ones({"a": 1, "b": 3}[key] + rank) for key in keys})
    assert (len(padded["a"]), len(padded["b"])) == (2, 4)


def test_dictionaries_are_paired_by_key(ranks):
    ranks(2).run(send_dictionaries_in_different_orders)


def pad_and_gather(dtype, lengths, **options):
    rank = PartialState(cpu=True).process_index
    padded = pad_across_processes(torch.ones(lengths[rank], 2, dtype=dtype).T, dim=-1, **options)
    assert padded.dtype == dtype
    return gather(padded)[::2].tolist()


@pytest.mark.parametrize(
    ("dtype", "lengths", "options", "expected"),
    [
        (torch.bool, (1, 3), {}, [[1, 0, 0], [1, 1, 1]]),
        (torch.bool, (2, 0), {"pad_index": -100}, [[1, 1], [1, 1]]),
        (torch.int64, (3, 1), {"pad_index": -100.0, "pad_first": True}, [[1, 1, 1], [-100, -100, 1]]),
        (torch.uint8, (0, 1), {"pad_index": 7}, [[7], [1]]),
        (torch.bfloat16, (1, 2), {"pad_index": -torch.inf}, [[1, -torch.inf], [1, 1]]),
    ],
)
def test_padding_keeps_the_type(ranks, dtype, lengths, options, expected):
    assert ranks(2).run(pad_and_gather, dtype, lengths, **options) == [expected, expected]


def pad_a_float_tensor():
    rank = PartialState(cpu=True).process_index
    tensor = torch.ones(1 + rank, requires_grad=True)
    pad_across_processes(tensor).sum().backward()
    assert_close(tensor.grad, torch.ones(1 + rank))
    with Traffic() as traffic:
        for shape in [(), (rank,), (2, rank), (rank, 3, 4)]:
            pad_across_processes(torch.ones(shape))
    return traffic.shapes


def test_padding_keeps_gradients_and_exchanges_sizes_in_one_shape(ranks):
    assert len(ranks(2).run(pad_a_float_tensor)[0]) == 1


def pad_badly():
    rank = PartialState(cpu=True).process_index
    for dim in (0, 1):
        with pytest.raises(DistributedOperationException, match=r"have \[1, 2\] dimensions"):
            pad_across_processes(torch.ones(2, 3) if rank else torch.tensor([]), dim=dim)
    with pytest.raises(ValueError, match=r"int64 cannot hold pad_index=0\.5"):
        pad_across_processes(torch.arange(rank), pad_index=0.5)
    with pytest.raises(TypeError, match="Unsupported types"):
        pad_across_processes(["text"])
    jagged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    with pytest.warns(CannotPadNestedTensorWarning):
        assert pad_across_processes(jagged) is jagged


def test_what_cannot_be_padded_is_reported_on_every_rank(ranks):
    ranks(2).run(pad_badly)


def gather_metrics_over_a_dataset():
    accelerator = Accelerator()
    results = []
    for batch in accelerator.prepare(torch.utils.data.DataLoader(range(7), batch_size=2)):
        data = {"odd": (batch % 2 == 1).expand(3, -1).T, "inner": {"name": [f"#{n}" for n in batch]}}
        results.append(accelerator.gather_for_metrics(data))
    odd = torch.cat([result["odd"] for result in results])
    return odd[:, 0].tolist(), [name for result in results for name in result["inner"]["name"]]


def test_metrics_in_a_dictionary_of_tensors_and_text_lose_only_the_repeated_samples(ranks):
    for odd, names in ranks(2).run(gather_metrics_over_a_dataset):
        assert odd == [n % 2 == 1 for n in range(7)]
        assert names == [f"#{n}" for n in range(7)]


def gather_metrics_from_one_rank():
    accelerator = Accelerator()
    errors = ["wrong"] * accelerator.process_index
    return [accelerator.gather_for_metrics(data) for data in (errors, {"errors": errors}, [])]


def test_metrics_may_be_an_empty_list_on_some_ranks(ranks):
    assert ranks(2).run(gather_metrics_from_one_rank) == [[["wrong"], {"errors": ["wrong"]}, []]] * 2


def gather_lone_metrics():
    accelerator = Accelerator()
    return accelerator.gather_for_metrics({"loss": accelerator.process_index / 2, "split": "test"})


def test_a_lone_value_in_a_dictionary_of_metrics_gives_one_entry_per_rank(ranks):
    assert ranks(2).run(gather_lone_metrics) == [{"loss": [0, 0.5], "split": ["test", "test"]}] * 2
