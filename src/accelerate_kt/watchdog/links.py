"""Opens a TCP connection between every two ranks, for their monitors. No port stays open afterward."""

import os
import secrets
import socket
import time
from contextlib import suppress
from multiprocessing.connection import wait

import psutil

from accelerate_kt.distributed.groups import Ranks

_CONNECT_TIMEOUT = 120  # seconds, from when every rank is known to be connecting
_TOKEN_BYTES = 16  # a rank sends its random token first, which tells it from a stranger
_REMEDY = (
    "Ranks must be able to connect to each other on any port. Set GLOO_SOCKET_IFNAME to their network's interface."
)


def connect(ranks: Ranks) -> dict[int, socket.socket]:
    """Return a connection to each other rank, by its number. Every rank must call it."""
    with _listen() as listener:
        offer = listener.getsockname()[:2], secrets.token_bytes(_TOKEN_BYTES)
        addresses, tokens = zip(*ranks.all_gather(offer), strict=True)
        links = {rank: _dial(rank, addresses[rank], tokens[ranks.rank]) for rank in range(ranks.rank)}
        return links | _accept(listener, {tokens[rank]: rank for rank in range(ranks.rank + 1, ranks.size)})


def _listen() -> socket.socket:
    """Listen on the address that gloo chooses, which the other ranks are known to reach."""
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


def _dial(rank: int, address: tuple[str, int], token: bytes) -> socket.socket:
    try:
        link = socket.create_connection(address, _CONNECT_TIMEOUT)
    except OSError as error:
        raise ConnectionError(
            f"Cannot reach rank {rank} at {address[0]}, port {address[1]}: {error}. {_REMEDY}"
        ) from error
    link.sendall(token)
    return link


def _accept(listener: socket.socket, expected: dict[bytes, int]) -> dict[int, socket.socket]:
    """Wait on all callers at once, so that a silent one, such as a port scanner, delays nobody."""
    links: dict[int, socket.socket] = {}
    callers: list[socket.socket] = []
    deadline = time.monotonic() + _CONNECT_TIMEOUT
    listener.setblocking(False)
    while (absent := set(expected.values()) - set(links)) and time.monotonic() < deadline:
        ready = wait([listener, *callers], deadline - time.monotonic())
        with suppress(BlockingIOError, ConnectionError):  # nobody new, or they have hung up already
            callers.append(listener.accept()[0])
        for caller in [each for each in callers if each in ready]:
            callers.remove(caller)
            try:
                links[expected[caller.recv(_TOKEN_BYTES)]] = caller
            except (KeyError, OSError):
                caller.close()
    for stranger in callers:
        stranger.close()
    if absent:
        raise ConnectionError(f"Rank {min(absent)} has not connected within {_CONNECT_TIMEOUT} s. {_REMEDY}")
    return links
