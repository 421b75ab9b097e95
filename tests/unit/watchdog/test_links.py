"""The monitors' connections, with strangers on their port."""

import socket
from contextlib import ExitStack

import pytest

from accelerate_kt.watchdog import links

TOKEN = bytes(range(16))


@pytest.fixture
def listener(monkeypatch):
    monkeypatch.setattr(links, "_CONNECT_TIMEOUT", 2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def test_strangers_that_call_first_delay_nobody(listener):
    with ExitStack() as stack:
        callers = [stack.enter_context(socket.create_connection(listener.getsockname(), 2)) for _ in range(5)]
        idle, halting, talkative, gone, rank = callers
        halting.sendall(TOKEN[:3])
        talkative.sendall(bytes(100))
        gone.close()
        rank.sendall(TOKEN + b"news")
        ((number, link),) = links._accept(listener, {TOKEN: 1}).items()
        assert (number, stack.enter_context(link).recv(4), idle.recv(1)) == (1, b"news", b"")


def test_a_rank_that_never_calls_is_named(listener, monkeypatch):
    monkeypatch.setattr(links, "_CONNECT_TIMEOUT", 0.1)
    with socket.create_connection(listener.getsockname()), pytest.raises(ConnectionError, match="Rank 3 has not"):
        links._accept(listener, {TOKEN: 3})
