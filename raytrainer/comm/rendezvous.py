"""Where the workers of a group find each other."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """Where one worker finds the others. Each back end has its own way to know."""

    rank: int
    size: int
    store: Callable[[], dist.Store]
    address: str | None  # For Gloo to listen on. Without one, the environment decides.
    timeout: timedelta
    only_gloo: bool = False

    def gloo(self, name: str, rank: int, size: int) -> Any:
        """It waits for the others."""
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
