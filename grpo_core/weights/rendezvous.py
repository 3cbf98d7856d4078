"""The meeting point from which a torch process group starts."""

import socket
from datetime import timedelta

import torch.distributed as dist

Address = tuple[str, int]


def host_store(host: str, timeout: timedelta) -> tuple[dist.Store, Address]:
    """Listen on a free port of `host` alone. Left to itself, TCPStore listens on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, (host, port)


def join_store(address: Address, timeout: timedelta) -> dist.Store:
    return dist.TCPStore(*address, is_master=False, timeout=timeout)
