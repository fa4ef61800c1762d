"""Whose program is at the other end of a loopback connection. Every user of a machine can reach its loopback."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_ESTABLISHED = "01"


def is_same_user(client_port: int, server_port: int) -> bool:
    """False where it cannot be told."""
    if sys.platform == "linux":
        return _owners(client_port, server_port) == {os.getuid()}
    return _is_among_own_connections(client_port, server_port)


def _owners(client_port: int, server_port: int) -> set[int]:
    """From the kernel's tables, which also list the sockets of processes that cannot be looked into."""
    ports, owners = (f"{client_port:04X}", f"{server_port:04X}"), set()
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, state, _, _, _, user, *_ = line.split()
            if (local[-4:], remote[-4:]) == ports:
                # A socket that is closing has lost its owner, and is listed as root's.
                owners.add(int(user) if state == _ESTABLISHED else -1)
    return owners


def _is_among_own_connections(client_port: int, server_port: int) -> bool:
    user = psutil.Process().username()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            connections = process.net_connections("tcp") if process.username() == user else []
            if any(
                each.raddr and (each.laddr.port, each.raddr.port) == (client_port, server_port) for each in connections
            ):
                return True
    return False
