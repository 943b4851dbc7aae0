"""Lets the ranks of a group find each other, and picks the network interface for Gloo."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from raytrainer.utils.machine import interface_of

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """Holds what one rank needs to connect to the others: rank, world size, store and address.

    The Ray runtime and the torchrun runtime each build their own.
    """

    rank: int
    size: int
    store: Callable[[], dist.Store]
    address: str | None  # Gloo listens here. If it is None, the environment decides.
    timeout: timedelta
    only_gloo: bool = False
    outlives_peers: bool = True  # It is false if a launcher restarts all workers together.

    def gloo(self, name: str, rank: int, size: int) -> Any:
        """Create a Gloo back end under the store prefix `name`, waiting for the other ranks."""
        backend: Any = dist.ProcessGroupGloo
        options = backend._Options()
        options._timeout = self.timeout
        if self.address:
            options._devices = [backend.create_device(hostname=self.address)]
        elif interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            options._devices = [backend.create_device(interface=interface.split(",")[0])]
        else:
            options._devices = [backend.create_default_device()]
        return backend(dist.PrefixStore(name, self.store()), rank, size, options)


class IsolatedStore(dist.Store):
    """Forwards to a `PrefixStore`, and keeps torch from reaching the store beneath the prefixes.

    After an error, NCCL's watchdog writes a key there. If that store outlives the workers, as
    torchrun's does, a later worker's default group finds the key and ends its process.
    """

    def __init__(self, store: dist.Store) -> None:
        super().__init__()
        self._store = store

    def clone(self) -> IsolatedStore:
        return self

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def wait(self, keys: list[str], *timeout: timedelta) -> None:
        self._store.wait(keys, *timeout)


def forget_nccl_errors(store: dist.Store) -> None:
    """Delete the key with which an earlier worker's NCCL watchdog has announced an error."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    with contextlib.suppress(RuntimeError):  # Not every store can delete.
        store.delete_key("exception_dump")


def choose_interface(store: dist.Store, rank: int, size: int) -> None:
    """Set `GLOO_SOCKET_IFNAME` if Gloo would listen on loopback although peers are remote.

    Gloo listens where the host name resolves, which on many machines is loopback. Every rank must
    call this.
    """
    store.set(f"route/{rank}", _route_to(os.environ.get("MASTER_ADDR", _LOOPBACK)))
    if "GLOO_SOCKET_IFNAME" in os.environ or not _is_loopback(socket.gethostname()):
        return
    # On the first machine `MASTER_ADDR` may be that very name, so use a peer's address.
    routes = (store.get(f"route/{other}").decode() for other in (rank, *range(size)))
    remote_address = next((route for route in routes if not _is_loopback(route)), None)
    if remote_address and (interface := interface_of(_route_to(remote_address))):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _route_to(host: str) -> str:
    """Return this machine's address as `host` would see it, without sending anything."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError:
        return _LOOPBACK


def _is_loopback(host: str) -> bool:
    """Return whether `host` is reached over the loopback interface."""
    return ipaddress.ip_address(_route_to(host)).is_loopback
