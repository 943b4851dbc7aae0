"""Runs one real `ray up` of `cluster.yaml`, from a laptop to two hosts, for all tests here."""

import contextlib
import json
from dataclasses import dataclass

import pytest
from machines import CHECKOUT, LOGIN, Machine, skip_unless_possible, wait_until


@dataclass
class Cluster:
    """Holds the three machines, and runs Ray's commands on them."""

    laptop: Machine
    head: Machine
    second: Machine
    is_complete: bool = False  # The second host is known to have joined, and to be undisturbed.

    def submit(self, script, arguments=""):
        """Start `ray submit` on the laptop, and return the running command."""
        return self.laptop.start(f"ray submit ~/cluster.yaml {script} -- {arguments}")

    def listing(self, kind):
        """Return Ray's own list of its nodes or actors."""
        return json.loads(self.head.run(f"ray list {kind} --format json 2> /dev/null"))

    def live_nodes(self):
        """Return the ids of the live nodes, by address."""
        return {n["node_ip"]: n["node_id"] for n in self.listing("nodes") if n["state"] == "ALIVE"}


@pytest.fixture(scope="session")
def launched(tmp_path_factory):
    """The cluster as `ray up` leaves it: the second host may not have joined yet."""
    skip_unless_possible()
    folder = tmp_path_factory.mktemp("machines")
    laptop = Machine("laptop", 1, folder)
    head, second = Machine("head", 2, folder, laptop), Machine("second", 3, folder, laptop)
    with contextlib.ExitStack() as stack:
        for machine in (laptop, head, second):
            stack.callback(machine.power_off)
            machine.boot()
        text = (CHECKOUT / "cluster.yaml").read_text()
        placeholders = {
            "HEAD_ADDRESS": head.address,
            "WORKER_ADDRESS": second.address,
            "LOGIN": LOGIN,
        }
        for placeholder, value in placeholders.items():
            text = text.replace(placeholder, value)
        (laptop.home / "cluster.yaml").write_text(text)
        laptop.run("ray up --yes ~/cluster.yaml")
        # `ray submit` copies one file, and `rsync-up` copies only to the head.
        laptop.run("ray rsync-up ~/cluster.yaml tests/system/hosts/script/recipe.py '~/recipe.py'")
        yield Cluster(laptop, head, second)


@pytest.fixture
def cluster(launched):
    """The cluster with both hosts in it."""
    if not launched.is_complete:  # Each query starts Ray's command line, which takes seconds.
        wait_until(lambda: launched.second.address in launched.live_nodes(), "the second host")
        launched.is_complete = True
    return launched
