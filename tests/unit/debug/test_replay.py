"""`replay`. The oracles are the run's own record, and what its workers noted as they went."""

import copy
import math
import re
import shutil

import helpers
import pytest
import torch
from cases.replay import (
    QUICK_CASES,
    assert_case_replays,
    assert_faithful,
    assert_random_steps_replay,
    noisy_learner,
    normed_model,
    shuffled,
)
from torch import nn

import raytrainer as rt


@pytest.mark.parametrize("workers", [2])
def test_random_steps_give_the_recorded_loss(trainer, workers):
    assert_random_steps_replay(trainer, workers)


def test_microbatches_and_model_are_those_that_the_workers_had(trainer, tmp_path):
    def step(model, batch):
        output, context = helpers.mse(model, batch), rt.context()
        if context.step == 9 and not (path := tmp_path / f"{context.rank}.pt").exists():
            torch.save([batch, output.loss.item(), model.state_dict(), context.world_size], path)
        return output

    learner = noisy_learner(model=normed_model, step=step)
    runner = trainer(workers=3, epochs=2, checkpoints=None)
    runner.fit(learner, data := shuffled(48))
    seen = [torch.load(tmp_path / f"{rank}.pt") for rank in range(3)]
    for rank in range(3):
        (tmp_path / f"{rank}.pt").unlink()
    replay = runner.replay(learner, data, 9)
    assert [microbatch.rank for microbatch in replay.pieces] == [0, 1, 2]
    for microbatch, (batch, loss, *_) in zip(replay.pieces, seen, strict=True):
        torch.testing.assert_close(microbatch.batch, batch, rtol=0, atol=0)
        assert torch.equal(data.dataset.clean[microbatch.indices][1], batch[1])
        assert microbatch.loss == pytest.approx(loss, rel=1e-5)
        *_, weights, world_size = torch.load(tmp_path / f"{microbatch.rank}.pt")
        assert world_size == 3
    # Adam turns rounding into a step for a bias that BatchNorm cancels.
    for name in ("0.weight", "1.running_var", "3.weight"):
        helpers.assert_close({name: weights[name]}, {name: seen[2][2][name]}, 1e-4)


def test_run_repeats_the_step_and_leaves_its_gradient(trainer):
    def modifying_batch(model, batch):
        return helpers.mse(model, [batch[0].mul_(2), batch[1]])

    learner, runner = noisy_learner(model=normed_model, step=modifying_batch), trainer(workers=2)
    row = rt.open_run(runner.fit(learner, shuffled()).path).steps().to_pylist()[3]
    replay = runner.replay(learner, shuffled(), 4)
    weights, generator = copy.deepcopy(replay.model.state_dict()), torch.get_rng_state()
    assert [replay.run(), replay.run()] == pytest.approx([row["loss"]] * 2, rel=1e-5)
    norm = nn.utils.get_total_norm([parameter.grad for parameter in replay.model.parameters()])
    assert norm.item() == pytest.approx(row["grad_norm"], rel=1e-5)
    helpers.assert_same_bits(replay.model, weights)
    assert torch.equal(torch.get_rng_state(), generator)
    replay.pieces[1].batch[1] += 100
    assert replay.run() > 1000 > replay.pieces[0].loss


@pytest.mark.parametrize("case", QUICK_CASES)
def test_replay_is_faithful_with(trainer, case):
    assert_case_replays(trainer, case)


def test_phase_is_replayed_after_the_phases_before_it(trainer):
    def phase(name, layer, **options):
        return rt.Phase(name, helpers.mse, lambda model: helpers.adamw(model[layer]), **options)

    phases = [phase("first", 0), phase("second", 3, every=2)]
    learner, runner = rt.Learner(model=helpers.noisy_model, phases=phases), trainer(workers=2)
    steps = rt.open_run(runner.fit(learner, shuffled()).path).steps()
    for name in ("first", "second"):
        replay = assert_faithful(runner, learner, shuffled(), [4], phase=name)
        assert replay.run() == pytest.approx(steps[f"{name}/loss"][3].as_py(), rel=1e-5)
    with pytest.raises(rt.ConfigError, match=r"step 3 ran the phases 'first'$"):
        runner.replay(learner, shuffled(), 3, phase="second")


@pytest.mark.parametrize("new_data", [False, True])
def test_branch_starts_from_its_source_run(trainer, new_data):
    source = trainer(workers=2, max_steps=4).fit(noisy_learner(), shuffled())
    runner = trainer(max_steps=9, checkpoints=None)
    runner.fit(noisy_learner(), shuffled(), resume_from=source.path, new_data=new_data)
    assert_faithful(runner, noisy_learner(), shuffled(), [5, 9])
    with pytest.raises(rt.ConfigError, match="has recorded steps 5 to 9"):
        runner.replay(noisy_learner(), shuffled(), 4)
    shutil.rmtree(source.path)
    with pytest.raises(rt.CheckpointError, match="branched from cannot be read"):
        runner.replay(noisy_learner(), shuffled(), 5)


def test_step_that_a_run_failed_in_is_replayed(trainer):
    def step(model, batch):
        return helpers.mse(model, batch).loss * (math.nan if rt.context().step == 3 else 1)

    learner, runner = noisy_learner(step=step, on_nonfinite="raise"), trainer(name="r")
    with pytest.raises(rt.TrainingError, match=r"trainer\.replay\(learner, train, 3\)"):
        runner.fit(learner, shuffled())
    replay = runner.replay(learner, shuffled(), 3)
    assert (math.isnan(replay.loss), replay.recorded_loss) == (True, None)
    raising = noisy_learner(
        step=lambda model, batch: step(model, batch) + 0 / (3 - rt.context().step)
    )
    with pytest.raises(rt.TrainingError, match="in step 3") as caught:
        runner.replay(raising, shuffled(), 3)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("wrapped", [False, True])
def test_objects_of_the_caller_are_unchanged(trainer, wrapped):
    model, counter = helpers.noisy_model(), helpers.Counter()
    learner = noisy_learner(model=(lambda: nn.Sequential(model)) if wrapped else model)
    runner = trainer(epochs=3, callbacks=[counter])
    runner.fit(learner, shuffled())
    trained = copy.deepcopy(model)
    assert_faithful(runner, learner, shuffled(), [15])
    helpers.assert_same_bits(model, trained)
    assert counter.steps == 18


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": lambda m, b: helpers.mse(m, b).loss + 1}, "step 1 is .* The code, the data or"),
        ({"optimizer": helpers.sgd}, "step 2 is .* step 1's lr was 0.01, and is now 0.05"),
        ({"clip_norm": 1e-9}, "learner.clip_norm was None, and is now 1e-09"),
        ({"model": helpers.noisy_model()}, "given as an object, which fit leaves trained"),
    ],
)
def test_changed_code_gives_a_warning(trainer, caplog, change, message):
    (runner := trainer()).fit(noisy_learner(), shuffled())
    (warning,) = runner.replay(noisy_learner(**change), shuffled(), 5).warnings
    assert warning in caplog.text
    assert re.search(f"not faithful.*{message}", warning)


def test_refusals_fit_in_one_line(trainer, monkeypatch):
    def refusal(runner, learner=None, data=None, step=2):
        with pytest.raises(rt.RaytrainerError) as caught:
            runner.replay(learner or noisy_learner(), data or shuffled(), step)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    assert "replay needs the name of a run" in refusal(trainer())
    assert "is not a run" in refusal(trainer(name="r"))
    (runner := trainer(name="r", workers=2, epochs=2)).fit(noisy_learner(), shuffled())
    assert "step=13: the run 'r' has recorded steps 1 to 12" in refusal(runner, step=13)
    assert "use a whole number of at least 1" in refusal(runner, step=0)
    assert "the run 'r' had seed=0" in refusal(trainer(name="r", seed=1))
    assert "the run ends after step 6 (epochs=1)" in refusal(trainer(name="r"), step=9)
    assert "need all of the run's 2 workers" in refusal(runner, noisy_learner(lockstep=True))
    assert "The model does not fit" in refusal(runner, helpers.learner(), step=9)
    assert "ran out of memory" in refusal(
        runner, noisy_learner(step=lambda m, b: torch.empty(2**60))
    )
    monkeypatch.setattr("raytrainer.debug.replay.runner.free_memory", lambda: 100)
    assert "too large to replay in one process" in refusal(runner)


def test_replay_prints_its_starting_checkpoint(trainer, capsys):
    trainer(name="r", epochs=2).fit(noisy_learner(), shuffled())
    trainer(name="r", epochs=2, progress="auto").replay(noisy_learner(), shuffled(), 9)
    assert capsys.readouterr().err == "Replaying step 9 of r from the checkpoint of step 6\n"


def test_extended_run_keeps_its_recorded_learning_rates(trainer):
    def cosine(optimizer, total):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)

    for epochs in (2, 5):
        (runner := trainer(name="r", epochs=epochs)).fit(
            noisy_learner(scheduler=cosine), shuffled()
        )
    assert_faithful(runner, noisy_learner(scheduler=cosine), shuffled(), [5, 13, 16])


def test_dropped_setting_is_named(trainer):
    trainer(name="r", skip_steps=[2]).fit(noisy_learner(), shuffled())
    (warning,) = trainer(name="r").replay(noisy_learner(), shuffled(), 5).warnings
    assert "skip_steps was (2), and is now None" in warning
