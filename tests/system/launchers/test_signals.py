"""Sends real signals to a script. The oracles are an uninterrupted run and a plain loop.

The scripts and their workers start without the fork server, since their process trees matter.
"""

import os
import signal

import helpers
import psutil
import pytest

import raytrainer as rt

pytestmark = pytest.mark.usefixtures("cold_start")

# A validation that is to be interrupted must be long.
VALID_SAMPLES = {"train": 40, "valid": 4000}
SCRIPT = """
    import pathlib, sys, helpers, raytrainer as rt

    workers, paused_in, valid_samples = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])

    def pausing_step(split):
        def step(model, batch):
            if split == paused_in and rt.context().step == 6 and helpers.once("reached"):
                helpers.wait_until(pathlib.Path("go").exists)
            return helpers.mse(model, batch)
        return step

    learner = helpers.learner(step=pausing_step("train"), valid_step=pausing_step("valid"))
    trainer = rt.Trainer(name="r", workers=workers, device="cpu", epochs=10**6, loggers=[])
    trainer.fit(learner, helpers.loader(), helpers.loader(valid_samples, 2))
    print("the next line")
"""


def start(tmp_path, workers, paused_in):
    """Start the script, and return once it waits in step 6 of "train" or of "valid"."""
    process = helpers.python(SCRIPT, workers, paused_in, VALID_SAMPLES[paused_in], cwd=tmp_path)
    helpers.wait_until(lambda: (tmp_path / "reached").exists() or process.poll() is not None)
    assert process.poll() is None, process.stdout.read()
    return process


@pytest.mark.parametrize(
    ("workers", "paused_in", "number", "code"),
    [
        (0, "train", signal.SIGINT, -signal.SIGINT),
        (0, "valid", signal.SIGTERM, 143),
        (0, "train", signal.SIGHUP, 129),
        (2, "train", signal.SIGTERM, 143),
        (2, "valid", signal.SIGINT, -signal.SIGINT),
    ],
)
def test_signal_to_the_process_group_saves_and_stops(
    trainer, tmp_path, workers, paused_in, number, code
):
    with start(tmp_path, workers, paused_in) as process:
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        (tmp_path / "go").touch()
        output = process.communicate()[0]
    assert (process.returncode, "the next line" in output) == (code, False), output
    helpers.assert_all_end(family)
    run = rt.open_run(tmp_path / "runs/r")
    assert (run.status, run.checkpoints[-1].step) == ("interrupted", len(run.steps()))
    if (workers, paused_in) == (0, "valid"):
        assert [row["step"] for row in run.history] == [3]

    # The script's step function differs from this one, so the resume must be asked for.
    settings = {"workers": workers, "epochs": run.checkpoints[-1].epoch + 1, "if_exists": "resume"}
    data = helpers.loader(), helpers.loader(VALID_SAMPLES[paused_in], 2)
    resumed, expected = (
        trainer(name=name, **settings).fit(helpers.learner(), *data) for name in ("r", "reference")
    )
    helpers.assert_same_bits(resumed.model, expected.model)
    assert resumed.history == expected.history


def test_second_ctrl_c_exits_at_once_and_keeps_the_earlier_checkpoint(tmp_path):
    with start(tmp_path, 0, "train") as process:
        run = rt.open_run(tmp_path / "runs/r")
        helpers.wait_until(lambda: run.checkpoints)
        helpers.wait_until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
    saved = rt.load_weights(helpers.linear(), run.path)
    helpers.assert_close(saved, helpers.plain_loop(helpers.loader()))


def test_private_ray_listens_on_loopback_and_ends_with_a_killed_driver(trainer, tmp_path):
    with start(tmp_path, 2, "train") as process:
        driver = psutil.Process(process.pid)
        family = [driver, *driver.children(recursive=True)]
        pids = {member.pid for member in family}
        listening = {
            connection.laddr.ip.removeprefix("::ffff:")
            for connection in psutil.net_connections("tcp")
            if connection.pid in pids and connection.status == psutil.CONN_LISTEN
        }
        with pytest.raises(rt.ConfigError, match="another driver"):
            trainer(name="r").fit(helpers.learner(), helpers.loader())
        process.kill()
    assert listening == {"127.0.0.1"}
    helpers.assert_all_end(family)
    assert rt.open_run(tmp_path / "runs/r").status == "crashed"
    result = trainer(name="r", epochs=3, if_exists="resume").fit(
        helpers.learner(), helpers.loader()
    )
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(), epochs=3))


def test_handlers_are_restored_after_a_fit_on_ray(trainer):
    numbers, ray_trainer = (signal.SIGINT, signal.SIGTERM), trainer(workers=2)
    before = list(map(signal.getsignal, numbers))
    ray_trainer.fit(helpers.learner(), helpers.loader())
    assert list(map(signal.getsignal, numbers)) == before
