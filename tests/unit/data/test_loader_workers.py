"""What a loader's process prints, or fails to hand over, reaches the user."""

import logging
import subprocess
import sys
import textwrap

import helpers
import pytest
from torch.utils.data import DataLoader, Dataset

import raytrainer as rt


class Talking(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        print("reading", index)
        print(f"error {index}", file=sys.stderr)
        logging.getLogger("mine").warning(f"logged {index}.")
        return helpers.regression()[index]


def test_on_ray_a_loader_process_prints_and_logs(trainer, tmp_path, capsys):
    result = trainer(name="r", workers=2).fit(
        helpers.learner(), DataLoader(Talking(), 8, num_workers=1)
    )
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))
    shown, log = capsys.readouterr().out, (tmp_path / "runs/r/experiment.log").read_text()
    for index in range(22):
        assert (f"reading {index}\n" in shown, f"error {index}\n" in shown) == (True, True)
        assert (f"reading {index}\n" in log, f"logged {index}." in log) == (True, True)


def test_a_batch_that_cannot_be_handed_over_is_an_error(trainer):
    data = DataLoader(
        helpers.regression(), 8, num_workers=1, collate_fn=lambda rows: [lambda: rows]
    )
    with pytest.raises(rt.TrainingError, match=r"(?s)cannot be sent to the training.*pickle"):
        trainer().fit(helpers.learner(), data)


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


@pytest.mark.slow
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
