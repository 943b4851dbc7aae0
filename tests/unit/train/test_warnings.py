"""What may have changed the result, or has left it as it was, is said."""

import math

import helpers
import pytest
import torch
import torch.distributed as dist

import raytrainer as rt
from raytrainer.storage.files import Files


def test_a_step_that_cannot_be_probed_is_named(trainer):
    def step(model, batch):
        return helpers.mse(model, [each.view(4, -1) for each in batch])

    result = trainer().fit(helpers.learner(step=step, micro_batch_size=4), helpers.loader(24))
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(24)))
    assert ["fails on other numbers of samples" in text for text in result.warnings] == [True]


def in_fours(loss):
    def step(model, batch):
        inputs, targets = (each.view(4, -1) for each in batch)
        return loss(model(inputs), targets)

    return helpers.learner(step=step, micro_batch_size=4)


def summed(preds, targets):
    return torch.nn.functional.l1_loss(preds, targets, reduction="sum")


def test_a_loss_that_says_that_it_is_a_sum_is_then_summed(trainer):
    expected = helpers.plain_loop(
        helpers.loader(24), step=lambda model, b: summed(model(b[0]), b[1])
    )
    helpers.assert_close(trainer().fit(in_fours(summed), helpers.loader(24)).model, expected)


@pytest.mark.parametrize(
    "loss", [lambda p, t: (p - t).square().sum(), lambda p, t: summed(p, t) + p.square().mean()]
)
def test_any_other_sum_is_then_refused_before_an_update(trainer, tmp_path, loss):
    with pytest.raises(rt.ConfigError, match="The loss is a sum"):
        trainer(name="r").fit(in_fours(loss), helpers.loader(24))
    assert rt.open_run(tmp_path / "runs/r").steps().num_rows == 0


def test_skipped_steps_stay_in_the_result_and_the_summary(trainer, caplog):
    def step(model, batch):
        return helpers.mse(model, batch).loss * (math.nan if rt.context().step in (1, 5) else 1)

    trainer(name="r").fit(helpers.learner(step=step), helpers.loader())
    assert "not finite in step 1" in caplog.text
    assert (
        len(
            trainer(name="r", max_steps=4)
            .fit(helpers.learner(step=step), helpers.loader())
            .warnings
        )
        == 1
    )
    result = trainer(name="r", epochs=2).fit(helpers.learner(step=step), helpers.loader())
    assert result.warnings == [
        "The loss is not finite in step 5: the update is skipped (2 so far). "
        "To look into it: trainer.replay(learner, train, 5)"
    ]
    assert result.warnings[0] in rt.open_run(result.path).summary()


def test_a_step_that_sometimes_forgets_to_return_is_pointed_out(trainer):
    learner = helpers.learner(
        step=lambda *given: helpers.mse(*given) if rt.context().step > 1 else None
    )
    result = trainer().fit(learner, helpers.loader())
    assert "returns its loss" in result.warnings[0]


def test_a_finished_run_keeps_its_record_and_says_that_nothing_was_trained(trainer, caplog):
    first = trainer(name="r", params={"fold": 1}).fit(helpers.learner(), helpers.loader())
    own = trainer(name="r", params={"fold": 2}, if_exists="resume")
    again = own.fit(helpers.learner(), helpers.loader(shuffle=True))
    assert (first.warnings, again.history) == ([], first.history)
    for said in (again.warnings[0], again.summary(), caplog.text):
        assert "Nothing was trained" in said
    assert rt.open_run(again.path).params == {"fold": 1}
    longer = trainer(name="r", params={"fold": 2}, epochs=2).fit(
        helpers.learner(), helpers.loader()
    )
    assert (longer.warnings, rt.open_run(longer.path).params) == ([], {"fold": 2})


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_if_exists_refuses_or_moves_the_old_run_aside(trainer, request, tmp_path, where):
    path = request.getfixturevalue("s3") if where == "s3" else tmp_path / "runs"
    settings = {"name": "r", "storage_path": path}
    first = trainer(if_exists="error", epochs=2, **settings).fit(
        helpers.learner(), helpers.loader()
    )
    with pytest.raises(rt.ConfigError, match="exists already"):
        trainer(if_exists="error", **settings).fit(helpers.learner(), helpers.loader())
    restart = trainer(if_exists="restart", **settings)
    with pytest.raises(rt.ConfigError, match="moved aside"):
        restart.fit(helpers.learner(), helpers.loader(), resume_from=first.path)
    result = restart.fit(helpers.learner(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))
    assert [c.step for c in rt.open_run(result.path).checkpoints] == [3]
    (name,) = set(Files.at(path).list_folders()) - {"r"}
    aside = rt.open_run((Files.at(path) / name).uri)
    assert (aside.history, aside.steps().num_rows) == (first.history, 6)
    helpers.assert_same_bits(rt.load_weights(helpers.linear(), aside.path), first.model)


def test_a_collective_over_uneven_pieces_is_named_as_the_cause(trainer):
    def step(model, batch):
        gathered = [torch.empty_like(batch[0]) for _ in range(2)]
        dist.all_gather(gathered, batch[0])
        return helpers.mse(model, batch)

    with pytest.raises(rt.TrainingError, match=r"uneven, with \[4, 3\] samples"):
        trainer(workers=2, recovery=rt.Recovery(max_failures=0)).fit(
            helpers.learner(step=step, lockstep=True), helpers.loader(15)
        )
