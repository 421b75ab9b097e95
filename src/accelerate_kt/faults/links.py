"""A TCP connection between every two ranks, for their watchers. No port stays open."""

import os
import secrets
import socket
from contextlib import suppress

import psutil

from accelerate_kt.ranks import Ranks

_CONNECTING = 120  # seconds, from when every rank is known to be here
_GREETING = 30


def connect(ranks: Ranks) -> dict[int, socket.socket]:
    """Collective."""
    with _listener() as listener:
        listener.settimeout(_CONNECTING)
        offers = ranks.share((listener.getsockname()[:2], secrets.token_bytes(16)))
        links = {rank: _dial(rank, offers[rank][0]) for rank in range(ranks.rank)}
        for link in links.values():
            link.sendall(offers[ranks.rank][1])
        expected = {offers[rank][1]: rank for rank in range(ranks.rank + 1, ranks.size)}
        while expected:
            link, _ = listener.accept()
            link.settimeout(_GREETING)
            rank = None
            with suppress(OSError):  # a stranger, such as a port scanner
                rank = expected.pop(link.recv(16, socket.MSG_WAITALL), None)
            if rank is None:
                link.close()
            else:
                links[rank] = link
    return links


def _dial(rank: int, address: tuple[str, int]) -> socket.socket:
    try:
        return socket.create_connection(address, _CONNECTING)
    except OSError as error:
        raise ConnectionError(
            f"Cannot reach rank {rank} at {address[0]}, port {address[1]}: {error}. Ranks must be able to connect to "
            "each other on any port. Set GLOO_SOCKET_IFNAME to the interface of their network."
        ) from error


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
