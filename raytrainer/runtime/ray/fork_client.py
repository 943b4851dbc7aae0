"""Has a fork server start a worker process of a private Ray, whose raylet runs this script.

It takes the place of Ray's setup script, and imports only the standard library, so it starts at
once. It stays alive as long as the forked worker does. A worker with a user's runtime environment
may need other packages or settings than a server has imported, and so gets a new interpreter. So
does any worker whose server has died.
"""

import contextlib
import os
import socket
import sys

# These variables name the servers' abstract Unix sockets, and the path of Ray's own setup script.
WORKER_SERVER = "RAYTRAINER_WORKER_SERVER"
METRICS_SERVER = "RAYTRAINER_METRICS_SERVER"
SETUP_SCRIPT = "RAYTRAINER_RAY_SETUP_SCRIPT"
_CONTEXT_OPTION = "--serialized-runtime-env-context="  # Only a runtime environment brings it.
SETUP_OPTIONS = (_CONTEXT_OPTION, "--language=")  # These are not for Ray's worker script.
_METRICS_MARK = "RAYTRAINER_IS_METRICS_ACTOR"
METRICS_RUNTIME_ENV = {"env_vars": {_METRICS_MARK: "1"}}


def main() -> None:
    """Wait for the end of a forked worker, or else replace this process as Ray would."""
    context = "".join(option for option in sys.argv if option.startswith(_CONTEXT_OPTION))
    if not context or _METRICS_MARK in context:
        name = os.environ[METRICS_SERVER if context else WORKER_SERVER]
        with socket.socket(socket.AF_UNIX) as server, contextlib.suppress(ConnectionError):
            server.connect(f"\0{name}")
            if server.recv(1):
                server.recv(1)  # This returns when the worker exits.
                return
    os.execv(sys.executable, [sys.executable, os.environ[SETUP_SCRIPT], *sys.argv[1:]])


if __name__ == "__main__":
    main()
