"""Keeps Python code from reaching another host. Every process of a test run loads it at startup."""

import ipaddress
import socket
import sys
from typing import Any


def enforce() -> None:
    sys.addaudithook(check)


def check(event: str, arguments: tuple[Any, ...]) -> None:
    """Refuse an audit event that looks up or contacts another host."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):  # else a Unix socket
        host = arguments[1][0]
    else:
        return
    if not _is_this_machine(host.decode() if isinstance(host, bytes) else host):
        raise ConnectionRefusedError(f"Tests run offline, so {host} is out of reach.")


def _is_this_machine(host: str | None) -> bool:
    if not host or host in ("localhost", socket.gethostname()):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified
