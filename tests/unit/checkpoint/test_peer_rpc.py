"""A peer server ends the connections of callers that make no progress, and clients reconnect."""

import contextlib
import pickle
import queue
import select
import socket

import pytest

from raytrainer.checkpoint import peer_rpc
from raytrainer.checkpoint.peer_rpc import PeerClient, PeerServer
from raytrainer.distributed.process_group import GroupBrokenError

PATIENCE = 20  # A test fails after waiting this many seconds.
LARGE = bytes(64 << 20)  # It does not fit in a socket's buffers.


@pytest.fixture
def ended(monkeypatch):
    """Shorten the server's limit. Return a queue that gets an item whenever a thread of it ends."""
    ends, serve = queue.Queue(), PeerServer._serve_connection

    def serve_and_tell(server, caller):
        serve(server, caller)
        ends.put(None)

    monkeypatch.setattr(peer_rpc, "_CALLER_SECONDS", 0.3, raising=False)
    monkeypatch.setattr(PeerServer, "_serve_connection", serve_and_tell)
    return ends


@pytest.fixture
def server(ended):
    def slow():
        """Return only once the server has given up on a later connection."""
        with socket.create_connection(server.address[:2]):
            return ended.get(timeout=PATIENCE) or "slow"

    handlers = {"large": lambda: LARGE, "echo": lambda value: value, "slow": slow}
    with contextlib.closing(PeerServer("127.0.0.1", handlers)) as server:
        yield server


@pytest.fixture
def client(server):
    with contextlib.closing(PeerClient(server.address, lambda: None)) as client:
        yield client


def request(name, *arguments):
    body = pickle.dumps((name, arguments))
    return peer_rpc._HEADER.pack(True, len(body)) + body


@pytest.mark.parametrize("stall", ["at once", "after the key", "in a request", "before the reply"])
def test_stalled_caller_loses_its_thread(server, ended, stall):
    key = server.address.key
    sent = {
        "at once": b"",
        "after the key": key,
        "in a request": key + request("echo", 1)[:-3],
        "before the reply": key + request("large"),
    }
    with socket.create_connection(server.address[:2]) as caller:
        caller.sendall(sent[stall])
        ended.get(timeout=PATIENCE)


@pytest.mark.parametrize("knows_key", [False, True])
def test_caller_that_trickles_bytes_is_cut_off(server, knows_key):
    key = server.address.key
    head, trickled = (key, request("echo", bytes(40))) if knows_key else (b"", key)
    with socket.create_connection(server.address[:2]) as caller:
        caller.sendall(head)
        with contextlib.suppress(ConnectionError):
            for byte in trickled[:-1]:
                caller.sendall(bytes([byte]))
                if select.select([caller], [], [], 0.1)[0]:
                    break
            else:
                pytest.fail("The server has waited for each byte")


def test_idle_client_reconnects(client, ended):
    for number in range(2):
        assert client.call("echo", number) == number
        ended.get(timeout=PATIENCE)


def test_slow_handler_is_not_cut_off(client):
    assert client.call("slow") == "slow"


def test_closed_server_does_not_answer_a_client_that_reconnects(server, client):
    blocks = bytes(range(251)) * 10_000
    assert client.call("echo", blocks) == blocks
    server.close()
    with pytest.raises(GroupBrokenError):
        client.call("echo", 1)


def test_server_that_hangs_up_every_time_is_unreachable(server):
    stranger = PeerClient(server.address._replace(key=bytes(32)), lambda: None)
    with contextlib.closing(stranger), pytest.raises(GroupBrokenError):
        stranger.call("echo", 1)
