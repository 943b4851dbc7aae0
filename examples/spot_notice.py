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


def ask(method: str, path: str, headers: dict[str, str]) -> str:
    request = urllib.request.Request(f"{SERVICE}/latest/{path}", headers=headers, method=method)
    with DIRECT.open(request, timeout=2) as answer:
        return answer.read().decode()


def notice() -> str | None:
    try:
        token = ask("PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        return ask("GET", "meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token})
    except OSError:  # Until there is one, the answer is 404.
        return None


def drain(why: str) -> bool:
    command = ["ray", "drain-node", *sys.argv[1:]]
    command += ["--reason=DRAIN_NODE_REASON_PREEMPTION", f"--reason-message=Spot notice: {why}"]
    return subprocess.run([*command, "--deadline-remaining-seconds=110"]).returncode == 0


if __name__ == "__main__":
    while not ((found := notice()) and drain(found)):
        time.sleep(2)
