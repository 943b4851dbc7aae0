"""Real signals to a real driver."""

import os
import signal

import helpers
import psutil
import pytest

import raytrainer as rt

SCRIPT = """
    import pathlib, sys, helpers, raytrainer as rt

    workers, held = int(sys.argv[1]), sys.argv[2]

    def holding(split):
        def step(model, batch):
            if split == held and rt.context().step == 6 and helpers.once("reached"):
                helpers.wait_until(pathlib.Path("go").exists)
            return helpers.mse(model, batch)
        return step

    learner = helpers.learner(step=holding("train"), valid_step=holding("valid"))
    trainer = rt.Trainer(name="r", workers=workers, device="cpu", epochs=10**6, loggers=[])
    trainer.fit(learner, helpers.loader(), helpers.loader(4000, 2))
    print("the next line")
"""


def start(tmp_path, workers, held):
    process = helpers.python(SCRIPT, workers, held, cwd=tmp_path)
    helpers.wait_until(lambda: (tmp_path / "reached").exists() or process.poll() is not None)
    assert process.poll() is None, process.stdout.read()
    return process


@pytest.mark.parametrize(
    ("workers", "held", "number", "code"),
    [
        (0, "train", signal.SIGINT, -signal.SIGINT),
        (0, "valid", signal.SIGTERM, 143),
        (0, "train", signal.SIGHUP, 129),
        (2, "train", signal.SIGTERM, 143),
        (2, "valid", signal.SIGINT, -signal.SIGINT),
    ],
)
def test_a_signal_to_the_whole_group_saves_and_stops(
    trainer, tmp_path, workers, held, number, code
):
    with start(tmp_path, workers, held) as process:
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        (tmp_path / "go").touch()
        output = process.communicate()[0]
    assert (process.returncode, "the next line" in output) == (code, False), output
    helpers.assert_all_end(family)
    run = rt.open_run(tmp_path / "runs/r")
    assert (run.status, run.checkpoints[-1].step) == ("interrupted", len(run.steps()))
    if (workers, held) == (0, "valid"):
        assert [row["step"] for row in run.history] == [3]

    def fit(name):
        own = trainer(name=name, workers=workers, epochs=run.checkpoints[-1].epoch + 1)
        own.if_exists = "resume"  # The script's step is another, since it waits.
        return lambda: own.fit(helpers.learner(), helpers.loader(), helpers.loader(4000, 2))

    resumed, whole = [finish() for finish in (fit("r"), fit("whole"))]
    helpers.assert_same_bits(resumed.model, whole.model)
    assert resumed.history == whole.history


def test_under_nohup_a_hangup_is_ignored(trainer):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        hang_up = helpers.At(1, lambda _: os.kill(os.getpid(), signal.SIGHUP))
        assert (
            trainer(callbacks=[hang_up]).fit(helpers.learner(), helpers.loader()).status
            == "completed"
        )
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_second_ctrl_c_leaves_at_once_with_the_earlier_checkpoint_whole(tmp_path):
    with start(tmp_path, 0, "train") as process:
        run = rt.open_run(tmp_path / "runs/r")
        helpers.wait_until(lambda: run.checkpoints)
        helpers.wait_until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
    saved = rt.load_weights(helpers.linear(), run.path)
    helpers.assert_close(saved, helpers.plain_loop(helpers.loader()))


def test_our_ray_listens_on_loopback_and_goes_with_a_killed_driver(trainer, tmp_path):
    with start(tmp_path, 2, "train") as process:
        driver = psutil.Process(process.pid)
        family = [driver, *driver.children(recursive=True)]
        pids = {each.pid for each in family}
        listening = {
            each.laddr.ip.removeprefix("::ffff:")
            for each in psutil.net_connections("tcp")
            if each.pid in pids and each.status == psutil.CONN_LISTEN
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


@pytest.mark.parametrize("workers", [0, 2])
def test_the_handlers_are_put_back(trainer, workers):
    def handlers():
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    own = trainer(workers=workers)
    before = handlers()
    own.fit(helpers.learner(), helpers.loader())
    assert handlers() == before
