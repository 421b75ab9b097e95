"""The simulator allows and refuses what CUDA does, and shows each kind of missing wait."""

import copy
import io

import pytest
import torch
from test_gpu_streaming import GPU, assert_same, one_layer

from accelerate_kt.moe.ops import schedule
from accelerate_kt.moe.ops.streaming import Streamer, _StagingBuffer
from simulated_cuda.counters import counters, set_counter, trace

MIXTURES = {
    "a host scalar": (True, lambda gpu, host: gpu + host[0]),
    "host indices": (True, lambda gpu, host: gpu[host.long()]),
    "a number": (True, lambda gpu, host: torch.where(gpu > 0, gpu, 0.0)),
    "its own generator": (True, lambda gpu, host: gpu.normal_(generator=torch.Generator("cuda"))),
    "a sum": (False, lambda gpu, host: gpu + host),
    "a device scalar": (False, lambda gpu, host: host + gpu[0]),
    "device indices": (False, lambda gpu, host: host[gpu.long()]),
    "index_select": (False, lambda gpu, host: gpu.index_select(0, host.long())),
    "a stack of scalars": (False, lambda gpu, host: torch.stack([gpu[0], host[0]])),
    "a product": (False, lambda gpu, host: gpu @ host),
    "two GPUs": (False, lambda gpu, host: gpu + gpu.to("cuda:1")),
    "numpy": (False, lambda gpu, host: gpu.numpy()),
    "a host generator": (False, lambda gpu, host: gpu.normal_(generator=torch.Generator())),
    "freed storage": (False, lambda gpu, host: (gpu.untyped_storage().resize_(0), gpu + 1)),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_devices_mix_as_on_cuda(name):
    (is_allowed, operation), operands = MIXTURES[name], (torch.ones(4, device=GPU), torch.ones(4))
    if is_allowed:
        assert operation(*operands).is_cuda
    else:
        with pytest.raises((RuntimeError, TypeError)):
            operation(*operands)


def test_a_download_is_nan_until_the_host_waits():
    pinned = torch.zeros(4).pin_memory().copy_(torch.ones(4, device=GPU), non_blocking=True)
    assert pinned.isnan().all()
    assert pinned.to(GPU, non_blocking=True).eq(1).all()  # the stream has its own order
    torch.cuda.synchronize()
    assert pinned.eq(1).all()


def test_an_upload_is_nan_to_a_stream_that_has_not_waited():
    with torch.cuda.stream(other := torch.cuda.Stream()):
        arrived = torch.ones(4).pin_memory().to(GPU, non_blocking=True)
    assert arrived.isnan().all()
    torch.cuda.current_stream().wait_stream(other)
    assert arrived.eq(1).all()


def test_changing_the_source_of_an_upload_is_an_error():
    (pinned := torch.ones(4).pin_memory()).to(GPU, non_blocking=True)
    pinned.zero_()
    with pytest.raises(RuntimeError, match="pinned memory was changed"):
        torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.cuda.Stream, "wait_stream"),
        (torch.cuda.Stream, "record_event"),
        (Streamer, "flush"),
        (_StagingBuffer, "finish"),
    ],
)
def test_each_wait_that_streaming_leaves_out_shows(monkeypatch, owner, name):
    monkeypatch.setattr(schedule, "STREAMED_ROWS", 6)
    monkeypatch.setattr(owner, name, lambda *_: None)
    with pytest.raises((AssertionError, RuntimeError, IndexError)):
        try:
            assert_same(one_layer("float32", Streamer(GPU), seed=3), one_layer("float32", None, seed=3))
        finally:
            torch.cuda.synchronize()


def test_memory_is_counted_and_can_run_out():
    before = torch.cuda.memory_allocated()
    fresh = torch.empty(256, device=GPU)
    assert (torch.cuda.memory_allocated() - before, bool(fresh.isnan().all())) == (1024, True)
    set_counter("cap", before + 2048)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(512, device=GPU)
    finally:
        set_counter("cap", 0)


def test_copies_and_waits_are_counted_and_traced():
    before = counters()
    with trace() as events:
        torch.ones(4).to(GPU).cpu()
    after = counters()
    assert (after.h2d_bytes - before.h2d_bytes, after.d2h_copies - before.d2h_copies) == (16, 1)
    assert after.syncs - before.syncs == 2
    assert {event for event, place in events if __file__ in place} == {"h2d", "d2h", "sync:h2d", "sync:d2h"}


def test_the_device_has_its_own_random_state():
    host, own = torch.get_rng_state(), torch.cuda.get_rng_state_all()
    first = torch.dropout(torch.ones(64, device=GPU), 0.5, True)
    torch.cuda.set_rng_state_all(own)
    assert torch.equal(first, torch.dropout(torch.ones(64, device=GPU), 0.5, True))
    assert torch.equal(host, torch.get_rng_state())


def test_saved_and_copied_tensors_stay_on_the_device():
    torch.save(tensor := torch.ones(4, device=GPU), file := io.BytesIO())
    file.seek(0)
    assert torch.load(file).device == copy.deepcopy(tensor).device == GPU


def test_autocast_follows_cudas_rules():
    with torch.autocast("cuda"):
        output = torch.nn.Linear(4, 4).cuda()(torch.ones(4, device=GPU))
        assert (output.dtype, output.softmax(0).dtype) == (torch.float16, torch.float32)
