"""`replay`. The oracles are the run's own record, and what its workers noted as they went."""

import copy
import math
import os
import random
import re
import shutil
import signal
import threading
from pathlib import Path

import helpers
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import raytrainer as rt


def normed():
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 2))


def noisy(**overrides):
    return helpers.learner(
        **{"model": helpers.noisy_model, "optimizer": helpers.adamw, **overrides}
    )


def shuffled(samples=45, batch_size=8):
    return DataLoader(helpers.Noisy(samples), batch_size, shuffle=True)


def assert_faithful(own, learner, data, steps, **options):
    for step in steps:
        replay = own.replay(learner, data, step, **options)
        assert replay.warnings == []
        assert replay.loss == pytest.approx(replay.recorded_loss, rel=1e-5), step
    return replay


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("workers", [0, 1, 2, 3])
def test_random_steps_give_the_recorded_loss(trainer, workers):
    def schedule(optimizer, total):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)

    learner = noisy(grad_accumulation=2, micro_batch_size=3, clip_norm=1.0, scheduler=schedule)
    own = trainer(workers=workers, epochs=6)
    result = own.fit(learner, shuffled(), helpers.loader())
    before, losses = files_in(result.path), rt.open_run(result.path).steps()["loss"].to_pylist()
    for step in [1, 18, *random.Random(workers).sample(range(2, 18), 5)]:
        assert assert_faithful(own, learner, shuffled(), [step]).recorded_loss == losses[step - 1]
    assert files_in(result.path) == before


def test_the_pieces_and_the_model_are_those_that_the_workers_had(trainer, tmp_path):
    def step(model, batch):
        output, context = helpers.mse(model, batch), rt.context()
        if context.step == 9 and not (path := tmp_path / f"{context.rank}.pt").exists():
            torch.save([batch, output.loss.item(), model.state_dict(), context.world_size], path)
        return output

    learner, own = noisy(model=normed, step=step), trainer(workers=3, epochs=2, checkpoints=None)
    own.fit(learner, data := shuffled(48))
    seen = [torch.load(tmp_path / f"{rank}.pt") for rank in range(3)]
    for rank in range(3):
        (tmp_path / f"{rank}.pt").unlink()
    replay = own.replay(learner, data, 9)
    assert [piece.rank for piece in replay.pieces] == [0, 1, 2]
    for piece, (batch, loss, *_) in zip(replay.pieces, seen, strict=True):
        torch.testing.assert_close(piece.batch, batch, rtol=0, atol=0)
        assert torch.equal(data.dataset.clean[piece.indices][1], batch[1])
        assert piece.loss == pytest.approx(loss, rel=1e-5)
        *_, weights, world_size = torch.load(tmp_path / f"{piece.rank}.pt")
        assert world_size == 3
    # Adam turns rounding into a step for a bias that BatchNorm cancels.
    for name in ("0.weight", "1.running_var", "3.weight"):
        helpers.assert_close({name: weights[name]}, {name: seen[2][2][name]}, 1e-4)


def test_run_repeats_the_step_and_leaves_its_gradient(trainer):
    def spoiling(model, batch):
        return helpers.mse(model, [batch[0].mul_(2), batch[1]])

    learner, own = noisy(model=normed, step=spoiling), trainer(workers=2)
    row = rt.open_run(own.fit(learner, shuffled()).path).steps().to_pylist()[3]
    replay = own.replay(learner, shuffled(), 4)
    weights, generator = copy.deepcopy(replay.model.state_dict()), torch.get_rng_state()
    assert [replay.run(), replay.run()] == pytest.approx([row["loss"]] * 2, rel=1e-5)
    norm = nn.utils.get_total_norm([each.grad for each in replay.model.parameters()])
    assert norm.item() == pytest.approx(row["grad_norm"], rel=1e-5)
    helpers.assert_same_bits(replay.model, weights)
    assert torch.equal(torch.get_rng_state(), generator)
    replay.pieces[1].batch[1] += 100
    assert replay.run() > 1000 > replay.pieces[0].loss


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_every_step_of_a_run_that_lost_a_worker_is_replayed(trainer, tmp_path, strategy):
    from ray.train import ScalingConfig

    def die(context):
        if helpers.once(tmp_path / "died"):
            os.kill(os.getpid(), signal.SIGKILL)

    own = trainer(
        workers=ScalingConfig(num_workers=(2, 3)),
        epochs=4,
        strategy=strategy,
        callbacks=[helpers.At(5, die, rank=0)],
        recovery=rt.Recovery(spare_every=None),
        checkpoints=rt.Checkpoints(keep=[rt.KeepLast(9)]),
    )
    own.fit(learner := noisy(grad_accumulation=2), shuffled())
    assert (tmp_path / "died").exists()
    assert_faithful(own, learner, shuffled(), range(1, 13))


def test_steps_that_were_done_twice_keep_their_first_cut(trainer, tmp_path):
    keep = rt.Checkpoints(every=rt.Every(steps=2), keep=[rt.KeepLast(99)])
    settings, learner = {"name": "r", "checkpoints": keep}, noisy()
    trainer(workers=3, max_steps=9, **settings).fit(learner, shuffled())
    for folder in sorted((tmp_path / "runs/r/checkpoints").iterdir())[2:]:
        shutil.rmtree(folder)  # As if the driver had died before they were written.
    (own := trainer(workers=2, max_steps=14, **settings)).fit(learner, shuffled())
    found = [assert_faithful(own, learner, shuffled(), [step]) for step in range(1, 15)]
    assert [len(replay.pieces) for replay in found] == [3] * 9 + [2] * 5


class Stream(IterableDataset):
    def __iter__(self):
        data = helpers.Noisy(30)
        return (data[index] for index in torch.randperm(30).tolist())


class OwnLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def shard(shard):
    return DataLoader(helpers.Noisy(12 + 8 * shard.rank), 4, shuffle=True)


def encode(model, batch):
    return model(batch[0]), batch[1]


def contrast(model, rows):
    return (rows[0] - rows[0].mean(0) - rows[1]).square().mean()


def halve(context):
    context.optimizer.param_groups[0]["lr"] /= 2


def slowing(training):
    while not training.should_stop():
        training.optimizer.param_groups[0]["lr"] = 0.1 / training.epoch
        training.train()
        training.save()


def plateau(optimizer, total):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)


CASES = {
    "a stream": {"data": lambda: DataLoader(Stream(), 8)},
    "a loader's own __iter__": {"data": lambda: OwnLoader(helpers.Noisy(30), 8, shuffle=True)},
    "whole batches": {"data": lambda: rt.WholeBatches(shuffled()), "grad_accumulation": 3},
    "uneven shards": {"data": lambda: rt.Shards(shard)},
    "a piece that BatchNorm refuses": {"data": lambda: shuffled(27), "model": normed},
    "encode": {"encode": encode, "step": contrast, "micro_batch_size": 2},
    "a plateau": {"scheduler": plateau},
    "a timed plateau": {
        "scheduler": plateau,
        "settings": {"validate_every": rt.Every(seconds=1e-6)},
    },
    "a callback": {"settings": {"callbacks": [helpers.At(3, halve)]}},
    "a loop": {"settings": {"loop": slowing}},
    "skip_steps": {"settings": {"skip_steps": [3, 8]}},
    "deterministic": {"settings": {"deterministic": True}, "micro_batch_size": 3},
    "fsdp": {"settings": {"strategy": "fsdp"}},
    "fp16": {"precision": "fp16"},
}


@pytest.mark.parametrize("case", CASES)
def test_it_holds_with(trainer, case):
    fields = dict(CASES[case])
    data, settings = fields.pop("data", shuffled), fields.pop("settings", {})
    keep = rt.Checkpoints(every=rt.Every(steps=6), keep=[rt.KeepLast(9)])
    own = trainer(workers=2, max_steps=11, checkpoints=keep, monitor="valid/loss", **settings)
    result = own.fit(learner := noisy(**fields), data(), helpers.loader())
    for checkpoint in rt.open_run(result.path).checkpoints:
        if checkpoint.step != 6:
            shutil.rmtree(checkpoint.path)
    replay = assert_faithful(own, learner, data(), [4, 6, 7, 11])
    assert {piece.rank for piece in replay.pieces} == {0, 1}


def test_a_phase_is_replayed_after_those_before_it(trainer):
    def phase(name, layer, **options):
        return rt.Phase(name, helpers.mse, lambda model: helpers.adamw(model[layer]), **options)

    phases = [phase("first", 0), phase("second", 3, every=2)]
    learner, own = rt.Learner(model=helpers.noisy_model, phases=phases), trainer(workers=2)
    steps = rt.open_run(own.fit(learner, shuffled()).path).steps()
    for name in ("first", "second"):
        replay = assert_faithful(own, learner, shuffled(), [4], phase=name)
        assert replay.run() == pytest.approx(steps[f"{name}/loss"][3].as_py(), rel=1e-5)
    with pytest.raises(rt.ConfigError, match=r"step 3 ran the phases 'first'$"):
        own.replay(learner, shuffled(), 3, phase="second")


def test_it_passes_a_stop_and_a_damaged_checkpoint(trainer, tmp_path):
    own = trainer(name="r", epochs=2, callbacks=[helpers.stop_at(3)])
    for _ in range(2):
        own.fit(noisy(), shuffled())
    for checkpoint in rt.open_run(tmp_path / "runs/r").checkpoints:
        Path(checkpoint.path, "state.json").write_text("{}")
    assert_faithful(own, noisy(), shuffled(), [9])


@pytest.mark.parametrize("new_data", [False, True])
def test_a_branch_sets_out_from_its_source(trainer, new_data):
    source = trainer(workers=2, max_steps=4).fit(noisy(), shuffled())
    own = trainer(max_steps=9, checkpoints=None)
    own.fit(noisy(), shuffled(), resume_from=source.path, new_data=new_data)
    assert_faithful(own, noisy(), shuffled(), [5, 9])
    with pytest.raises(rt.ConfigError, match="has recorded steps 5 to 9"):
        own.replay(noisy(), shuffled(), 4)
    shutil.rmtree(source.path)
    with pytest.raises(rt.CheckpointError, match="branched from cannot be read"):
        own.replay(noisy(), shuffled(), 5)


def test_the_step_that_a_run_failed_in_is_replayed(trainer):
    def step(model, batch):
        return helpers.mse(model, batch).loss * (math.nan if rt.context().step == 3 else 1)

    learner, own = noisy(step=step, on_nonfinite="raise"), trainer(name="r")
    with pytest.raises(rt.TrainingError, match=r"trainer\.replay\(learner, train, 3\)"):
        own.fit(learner, shuffled())
    replay = own.replay(learner, shuffled(), 3)
    assert (math.isnan(replay.loss), replay.recorded_loss) == (True, None)
    raising = noisy(step=lambda model, batch: step(model, batch) + 0 / (3 - rt.context().step))
    with pytest.raises(rt.TrainingError, match="in step 3") as caught:
        own.replay(raising, shuffled(), 3)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("around", [False, True])
def test_the_callers_objects_stay_as_they_were(trainer, around):
    model, counter = helpers.noisy_model(), helpers.Counter()
    learner = noisy(model=(lambda: nn.Sequential(model)) if around else model)
    own = trainer(epochs=3, callbacks=[counter])
    own.fit(learner, shuffled())
    trained = copy.deepcopy(model)
    assert_faithful(own, learner, shuffled(), [15])
    helpers.assert_same_bits(model, trained)
    assert counter.steps == 18


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"step": lambda m, b: helpers.mse(m, b).loss + 1}, "step 1 is .* The code, the data or"),
        ({"optimizer": helpers.sgd}, "step 2 is .* step 1's lr was 0.01, and is now 0.05"),
        ({"clip_norm": 1e-9}, "learner.clip_norm was None, and is now 1e-09"),
        ({"model": helpers.noisy_model()}, "given as an object, which fit leaves trained"),
    ],
)
def test_changed_code_is_told(trainer, caplog, change, words):
    (own := trainer()).fit(noisy(), shuffled())
    (warning,) = own.replay(noisy(**change), shuffled(), 5).warnings
    assert warning in caplog.text
    assert re.search(f"not faithful.*{words}", warning)


def test_what_cannot_be_replayed_is_refused_in_one_line(trainer, monkeypatch):
    def refusal(own, learner=None, data=None, step=2):
        with pytest.raises(rt.RaytrainerError) as caught:
            own.replay(learner or noisy(), data or shuffled(), step)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    assert "replay needs the name of a run" in refusal(trainer())
    assert "is not a run" in refusal(trainer(name="r"))
    (own := trainer(name="r", workers=2, epochs=2)).fit(noisy(), shuffled())
    assert "step=13: the run 'r' has recorded steps 1 to 12" in refusal(own, step=13)
    assert "use a whole number of at least 1" in refusal(own, step=0)
    assert "the run 'r' had seed=0" in refusal(trainer(name="r", seed=1))
    assert "the run ends after step 6 (epochs=1)" in refusal(trainer(name="r"), step=9)
    assert "need all of the run's 2 workers" in refusal(own, noisy(lockstep=True))
    assert "The model does not fit" in refusal(own, helpers.learner(), step=9)
    assert "ran out of memory" in refusal(own, noisy(step=lambda m, b: torch.empty(2**60)))
    monkeypatch.setattr("raytrainer.debug.replay.runner.free_memory", lambda: 100)
    assert "too large to replay in one process" in refusal(own)


def test_it_says_where_it_sets_out(trainer, capsys):
    trainer(name="r", epochs=2).fit(noisy(), shuffled())
    trainer(name="r", epochs=2, progress="auto").replay(noisy(), shuffled(), 9)
    assert capsys.readouterr().err == "Replaying step 9 of r from the checkpoint of step 6\n"


def test_a_failure_in_a_calls_first_step_has_that_calls_cut(trainer):
    def step(model, batch):
        return helpers.mse(model, batch).loss * (math.nan if rt.context().rank else 1)

    learner = noisy(step=step, on_nonfinite="raise")
    source = trainer(name="r", max_steps=4).fit(learner, shuffled())
    for name in ("branch", "r"):
        own = trainer(name=name, workers=2)
        with pytest.raises(rt.TrainingError, match="in step 5"):
            own.fit(learner, shuffled(), resume_from=source.path)
        replay = own.replay(learner, shuffled(), 5)
        assert [math.isnan(piece.loss) for piece in replay.pieces] == [False, True]
        with pytest.raises(rt.ConfigError, match="step=6"):
            own.replay(learner, shuffled(), 6)


def test_each_rank_has_its_own_copy_of_what_the_shards_remember(trainer):
    luck = random.Random(0)

    def shard(shard):
        return DataLoader(helpers.Noisy(24), 4, sampler=luck.sample(range(24), 24)[shard.rank :: 2])

    (own := trainer(workers=2, epochs=4)).fit(noisy(), rt.Shards(shard))
    assert_faithful(own, noisy(), rt.Shards(shard), [2, 5, 11])


def test_a_run_that_was_made_longer_keeps_the_rates_that_it_had(trainer):
    def cosine(optimizer, total):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)

    for epochs in (2, 5):
        (own := trainer(name="r", epochs=epochs)).fit(noisy(scheduler=cosine), shuffled())
    assert_faithful(own, noisy(scheduler=cosine), shuffled(), [5, 13, 16])


def two_groups(model, rate=0.01, decay=0):
    groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "lr": 0.03}]
    return torch.optim.AdamW(groups, rate, weight_decay=decay)


def floored(optimizer, total):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total, eta_min=0.005)


def one_cycle(optimizer, total):
    """It moves the momentum too."""
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.02, 0.05], total)


def in_phases(rate):
    def phase(name, layer, **options):
        def optimizer(model):
            return torch.optim.SGD(model[layer].parameters(), rate * (1 + layer), 0.9)

        return rt.Phase(name, helpers.mse, optimizer, scheduler=floored, **options)

    return rt.Learner(model=helpers.noisy_model, phases=[phase("a", 0, every=2), phase("b", 3)])


RETUNED = {
    "phases": in_phases,
    "groups": lambda rate: noisy(optimizer=lambda m: two_groups(m, rate), scheduler=floored),
    "one cycle": lambda rate: noisy(optimizer=two_groups, scheduler=one_cycle),
    "no scheduler": lambda rate: noisy(optimizer=lambda m: two_groups(m, rate, (0.01 - rate) * 99)),
}


@pytest.mark.parametrize("rate", [0.01, 0.002])
@pytest.mark.parametrize("name", RETUNED)
def test_each_phase_and_group_keeps_the_settings_that_it_had(trainer, name, rate):
    first = trainer(name="r", epochs=2).fit(RETUNED[name](0.01), shuffled())
    last = (own := trainer(name="r", epochs=3)).fit(RETUNED[name](rate), shuffled())
    shutil.rmtree(Path(last.path, "checkpoints"))
    assert_faithful(own, RETUNED[name](rate), shuffled(), [6, 18])
    helpers.assert_close(own.replay(RETUNED[name](rate), shuffled(), 13).model, first.model)


def test_a_run_that_recorded_only_its_first_rate_keeps_that(trainer, tmp_path):
    for epochs in (2, 3):
        (own := trainer(name="r", epochs=epochs)).fit(noisy(scheduler=floored), shuffled())
    shutil.rmtree(tmp_path / "runs/r/metrics/hyperparameters")
    assert_faithful(own, noisy(scheduler=floored), shuffled(), [11])


def test_a_callback_that_cannot_be_copied_is_put_back_with_the_model_that_it_holds(trainer):
    model, counter = helpers.noisy_model(), helpers.Counter()
    counter.lock = threading.Lock()
    shrink = helpers.At(14, lambda context: model[0].weight.data.mul_(0.5))
    (own := trainer(epochs=3, callbacks=[counter, shrink])).fit(noisy(model=model), shuffled())
    trained = copy.deepcopy(model)
    (warning,) = own.replay(noisy(model=model), shuffled(), 16).warnings
    assert "a copy of the model" in warning
    helpers.assert_same_bits(model, trained)
    assert counter.steps == 18


def test_a_setting_that_was_dropped_is_named(trainer):
    trainer(name="r", skip_steps=[2]).fit(noisy(), shuffled())
    (warning,) = trainer(name="r").replay(noisy(), shuffled(), 5).warnings
    assert "skip_steps was (2), and is now None" in warning


def test_damaged_cuts_come_back_with_the_next_resume(trainer, tmp_path):
    trainer(name="r").fit(noisy(micro_batch_size=2), shuffled())
    (tmp_path / "runs/r/metrics/cuts.json").write_text("[[")
    (own := trainer(name="r", epochs=2)).fit(noisy(), shuffled())
    assert len(assert_faithful(own, noisy(), shuffled(), [3]).pieces) == 4
