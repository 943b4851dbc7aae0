"""Tests the error for a /dev/shm that is too small for a loader's processes, as in a container."""

import subprocess
import sys
import textwrap

import helpers
import pytest

SMALL_SHARED_MEMORY = """
    import helpers, pytest, torch, raytrainer as rt
    from torch.utils.data import DataLoader

    def stacked(rows):
        return [torch.stack(column) for column in zip(*rows)]

    rows = [(torch.ones(1 << 19), torch.ones(2)) for _ in range(4)]
    for collate in (None, stacked):
        with pytest.raises(rt.TrainingError, match="/dev/shm, which is too small.*--shm-size"):
            data = DataLoader(rows, 2, num_workers=1, collate_fn=collate)
            rt.Trainer(workers=0, device="cpu", loggers=[]).fit(helpers.learner(), data)
"""


def test_too_little_shared_memory_is_named(tmp_path):
    private = ["unshare", "--map-root-user", "--mount", "--propagation=private", "sh", "-c"]
    mount = "mount -t tmpfs -o size=1m tmpfs /dev/shm"
    if sys.platform != "linux" or subprocess.run([*private, mount]).returncode:
        pytest.skip("This needs a mount namespace of its own")
    (tmp_path / "script.py").write_text(textwrap.dedent(SMALL_SHARED_MEMORY))
    command = [*private, f"{mount} && exec {sys.executable} script.py"]
    options = {"capture_output": True, "text": True, "timeout": helpers.PATIENCE_SECONDS}
    done = subprocess.run(command, cwd=tmp_path, **options)
    assert done.returncode == 0, done.stderr
