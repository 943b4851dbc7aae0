"""Turns AWS's two-minute notice for a spot machine into a drain of its Ray node.

aws.yaml starts this on each worker machine. Its arguments go to `ray drain-node`.
"""

import os
import subprocess
import sys
import time
import urllib.request

SERVICE = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://169.254.169.254").rstrip("/")
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(method: str, path: str, headers: dict[str, str]) -> str:
    """Send a request to the instance metadata service, and return the response's body."""
    request = urllib.request.Request(f"{SERVICE}/latest/{path}", headers=headers, method=method)
    with DIRECT.open(request, timeout=2) as response:
        return response.read().decode()


def read_notice() -> str | None:
    """Return the spot interruption notice, or None if there is none."""
    try:
        token = fetch("PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        return fetch("GET", "meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token})
    except OSError:  # The service answers 404 until there is a notice.
        return None


def drain(notice: str) -> bool:
    """Ask Ray to drain this node, and return whether it accepted."""
    command = ["ray", "drain-node", *sys.argv[1:]]
    command += ["--reason=DRAIN_NODE_REASON_PREEMPTION", f"--reason-message=Spot notice: {notice}"]
    return subprocess.run([*command, "--deadline-remaining-seconds=110"]).returncode == 0


if __name__ == "__main__":
    while not ((notice := read_notice()) and drain(notice)):
        time.sleep(2)
