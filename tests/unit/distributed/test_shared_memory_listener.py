"""A silent connection to a rank's Unix socket cannot keep that rank from starting."""

import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

from raytrainer.distributed import shared_memory
from raytrainer.distributed.shared_memory import ShmGroup


def test_rank_gives_up_shared_memory_if_a_caller_stays_silent(monkeypatch):
    monkeypatch.setattr(shared_memory, "_ACCEPT_SECONDS", 0.05, raising=False)
    name, group = f"\0raytrainer-{uuid.uuid4().hex}", ShmGroup([0, 1], 0, [0], lambda: None)
    with (
        ThreadPoolExecutor(1) as thread,
        socket.socket(socket.AF_UNIX) as listener,
        socket.socket(socket.AF_UNIX) as caller,
    ):
        listener.bind(name)
        listener.listen()
        caller.connect(name)
        assert not thread.submit(group._accept_higher_ranks, listener).result(timeout=10)
