"""A TCP connection between every two ranks, for their watchers. No port stays open."""

import os
import secrets
import selectors
import socket
import time
from contextlib import suppress
from typing import cast

import psutil

from accelerate_kt.distributed.groups import Ranks

_CONNECTING = 120  # seconds, from when every rank is known to be here
_REMEDY = (
    "Ranks must be able to connect to each other on any port. Set GLOO_SOCKET_IFNAME to their network's interface."
)
_TOKEN = 16  # bytes with which a rank introduces itself


def connect(ranks: Ranks) -> dict[int, socket.socket]:
    """Collective. Returns a connection to each other rank."""
    with _listener() as listener:
        offers = ranks.all_gather((listener.getsockname()[:2], secrets.token_bytes(_TOKEN)))
        links = {rank: _dial(rank, offers[rank][0]) for rank in range(ranks.rank)}
        for link in links.values():
            link.sendall(offers[ranks.rank][1])
        return links | _accept(listener, {offers[rank][1]: rank for rank in range(ranks.rank + 1, ranks.size)})


def _accept(listener: socket.socket, expected: dict[bytes, int]) -> dict[int, socket.socket]:
    """Listen to all callers at once, so that one that says nothing, such as a port scanner, delays nobody."""
    links: dict[int, socket.socket] = {}
    heard: dict[socket.socket, bytes] = {}
    deadline = time.monotonic() + _CONNECTING
    listener.setblocking(False)
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while absent := sorted(set(expected.values()) - set(links)):
            if (left := deadline - time.monotonic()) <= 0:
                break
            for key, _ in selector.select(left):
                if key.fileobj is listener:
                    with suppress(BlockingIOError, ConnectionError):  # it has hung up already
                        heard[caller := listener.accept()[0]] = b""
                        selector.register(caller, selectors.EVENT_READ)
                    continue
                caller, part = cast(socket.socket, key.fileobj), b""
                with suppress(OSError):
                    part = caller.recv(_TOKEN - len(heard[caller]))
                heard[caller] += part
                if not part or len(heard[caller]) == _TOKEN:
                    selector.unregister(caller)
                    if (token := heard.pop(caller)) in expected:
                        links[expected[token]] = caller
                    else:
                        caller.close()
    for stranger in heard:
        stranger.close()
    if absent:
        raise ConnectionError(f"Rank {absent[0]} has not connected within {_CONNECTING} s. {_REMEDY}")
    return links


def _dial(rank: int, address: tuple[str, int]) -> socket.socket:
    try:
        return socket.create_connection(address, _CONNECTING)
    except OSError as error:
        place = f"{address[0]}, port {address[1]}"
        raise ConnectionError(f"Cannot reach rank {rank} at {place}: {error}. {_REMEDY}") from error


def _listener() -> socket.socket:
    """On the address that gloo chooses, which the other ranks are known to reach."""
    candidates = []
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        candidates = [(each.family, each.address) for each in psutil.net_if_addrs()[interfaces.split(",")[0]]]
    else:
        with suppress(OSError):
            found = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
            candidates = [(family, str(address[0])) for family, *_, address in found]
    for family, address in candidates:
        if family in (socket.AF_INET, socket.AF_INET6):
            with suppress(OSError):
                return socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    return socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
