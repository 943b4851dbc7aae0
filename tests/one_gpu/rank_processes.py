"""Keeps one process for each rank, all on one GPU, and runs functions in them. Needs no Ray."""

import os
import pickle
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe, wait

import cloudpickle


class RankProcesses:
    """Starts `size` processes with torchrun's variables, and the NCCL options of Ray workers."""

    def __init__(self, size, port, variables):
        self.size, self.is_busy = size, False
        launcher = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        self._variables = os.environ | variables | launcher
        self._processes, self._connections = {}, {}
        for rank in range(size):
            self._spawn(rank)

    def start(self, function):
        """Call `function(rank)` in all ranks, without waiting."""
        self.is_busy = True
        for connection in self._connections.values():
            connection.send_bytes(cloudpickle.dumps(function))

    def has_reply(self):
        """Return whether some rank's call has ended."""
        return bool(wait(self._connections.values(), 0))

    def results(self, ranks=None):
        """Wait for the started calls, and return their results. Raise at the first error."""
        ranks = range(self.size) if ranks is None else ranks
        pending, results = {self._connections[rank]: rank for rank in ranks}, {}
        while pending:
            for connection in wait(pending):
                rank = pending.pop(connection)
                try:
                    results[rank], error = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    error = f"Its process ended with status {self._processes[rank].wait()}."
                if error:
                    raise RuntimeError(f"Rank {rank} failed:\n{error}")
        self.is_busy = False
        return [results[rank] for rank in ranks]

    def run(self, function):
        """Call `function(rank)` in all ranks, and return the results."""
        self.start(function)
        return self.results()

    def replace(self, rank):
        """Kill a rank's process, and start another."""
        self._kill(rank)
        self._spawn(rank)

    def close(self):
        for rank in range(self.size):
            self._kill(rank)

    def _spawn(self, rank):
        self._connections[rank], theirs = Pipe()
        # NCCL lets ranks share a GPU if each seems to be on a host of its own.
        variables = self._variables | {"RANK": str(rank), "NCCL_HOSTID": f"rank-{rank}"}
        with theirs:
            command = [sys.executable, __file__, str(theirs.fileno())]
            process = subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()])
        self._processes[rank] = process

    def _kill(self, rank):
        self._processes[rank].kill()
        self._processes[rank].wait()
        self._connections[rank].close()


def serve(connection, rank):
    """Run the functions that arrive, and send back each one's result and traceback."""
    while True:
        request = connection.recv_bytes()
        try:
            reply = cloudpickle.dumps((pickle.loads(request)(rank), None))
        except Exception:
            reply = cloudpickle.dumps((None, traceback.format_exc()))
        connection.send_bytes(reply)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), int(os.environ["RANK"]))
