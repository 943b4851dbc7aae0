"""Several updates in a step."""

from dataclasses import replace

import block_models
import helpers
import pytest
import scenarios
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LinearLR

import raytrainer as rt

EPOCHS = 3  # Of three steps, the last of which has 6 samples.


def pair():
    critic = nn.Sequential(block_models.Block(2), block_models.Block(2), nn.Linear(2, 1))
    return nn.ModuleDict({"maker": block_models.Net(), "critic": critic})


def judge(model, batch):
    """It leaves gradients on the maker, and spoils the batch for whoever gets it next."""
    fake, real = model.critic(model.maker(batch[0].mul_(2))), model.critic(batch[1])
    return F.softplus(fake).mean() + F.softplus(-real).mean()


def make(model, batch):
    model.critic[0].requires_grad_(False)  # And it stays so.
    return F.softplus(-model.critic(model.maker(batch[0]))).mean()


def decay(optimizer, total):
    return LinearLR(optimizer, 1.0, 0.1, total)


def phases(judge=judge, make=make, every=(1, 2)):
    return [
        rt.Phase("critic", judge, lambda m: helpers.sgd(m.critic), scheduler=decay, every=every[0]),
        rt.Phase(
            "maker",
            make,
            lambda m: helpers.sgd(m.maker),
            scheduler=decay,
            every=every[1],
            clip_norm=0.1,
        ),
    ]


def gan(**steps):
    return rt.Learner(model=pair, phases=phases(**steps))


def plain_loop(every=(1, 2)):
    """The model, and for each step that a phase ran in, its loss, samples and gradient's sum."""
    torch.manual_seed(0)
    model, batches, seen = pair(), list(helpers.loader()) * EPOCHS, {"critic": {}, "maker": {}}
    optimizers = [each.optimizer(model) for each in phases()]
    schedulers = [decay(o, len(batches) // n) for o, n in zip(optimizers, every, strict=True)]
    for step, batch in enumerate(batches, 1):
        for phase, optimizer, scheduler in zip(
            phases(every=every), optimizers, schedulers, strict=True
        ):
            if step % phase.every == 0:
                model.requires_grad_().zero_grad()
                loss = phase.step(model, [each.clone() for each in batch])
                loss.backward()
                nn.utils.clip_grad_norm_(model[phase.name].parameters(), phase.clip_norm or 1e9)
                optimizer.step()
                scheduler.step()
                seen[phase.name][step] = loss.item(), len(batch[0]), slope(model[phase.name])
    return model, seen


def slope(part):
    found = [p.grad.abs().sum().item() for p in part.parameters() if p.grad is not None]
    return sum(found) if found else None


class Slopes(rt.Callback):
    def on_step_end(self, context):
        for name, part in context.model.items():
            if (found := slope(part)) is not None:
                context.log(f"{name}/slope", found)


@scenarios.PLACES
def test_phases_equal_the_plain_loop_also_through_a_resume(trainer, workers, strategy):
    settings = {"workers": workers, "strategy": strategy, "epochs": EPOCHS, "callbacks": [Slopes()]}
    whole, (model, seen) = trainer(**settings).fit(gan(), helpers.loader()), plain_loop()
    helpers.assert_close(whole.model, model)
    rows = scenarios.curves(whole)
    for name, steps in seen.items():
        for column, place in (("loss", 0), ("slope", 2)):
            found = {r["step"]: r[f"{name}/{column}"] for r in rows if r[f"{name}/{column}"]}
            assert found == pytest.approx({n: each[place] for n, each in steps.items()}, rel=1e-5)
        last = [steps[n] for n in (7, 8, 9) if n in steps]
        mean = sum(loss * count for loss, count, _ in last) / sum(each[1] for each in last)
        assert whole.metrics[f"train/{name}/loss"] == pytest.approx(mean)
    assert whole.metrics["train/loss"] == whole.metrics["train/critic/loss"]
    assert whole.warnings == []
    scenarios.assert_same_run(
        scenarios.resumed(trainer, gan(), helpers.loader(), stop=5, **settings), whole
    )


@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 0), ("fsdp", 1)])
def test_a_worker_lost_between_two_phases_changes_nothing(trainer, tmp_path, strategy, rank):
    own = trainer(workers=3, strategy=strategy, epochs=EPOCHS, callbacks=[Slopes()])
    own.checkpoints = rt.Checkpoints(every=rt.Every(steps=99))  # A lost write would rewind the run.
    struck = gan(make=scenarios.dying(make, tmp_path / "died", step=6, rank=rank))
    scenarios.assert_same_run(own.fit(struck, helpers.loader()), own.fit(gan(), helpers.loader()))
    assert (tmp_path / "died").exists()


def test_the_first_phase_need_not_run_in_every_step(trainer):
    result = trainer(epochs=EPOCHS).fit(gan(every=(3, 1)), helpers.loader())
    model, seen = plain_loop((3, 1))
    helpers.assert_close(result.model, model)
    assert result.metrics["train/loss"] == pytest.approx(seen["critic"][9][0])


def test_a_stop_within_a_step_waits_for_its_last_phase(trainer):
    def stopping(model, batch):
        if rt.context().step == 4 and rt.context().rank == 1:
            rt.context().stop()
        return judge(model, batch)

    own = trainer(name="gan", workers=2, epochs=EPOCHS)
    assert own.fit(gan(judge=stopping), helpers.loader()).steps == 4
    helpers.assert_close(own.fit(gan(judge=stopping), helpers.loader()).model, plain_loop()[0])


@pytest.mark.parametrize("workers", [0, 2])
def test_half_a_step_is_not_saved(trainer, workers):
    def failing(model, batch):
        assert rt.context().step != 6
        return make(model, batch)

    own = trainer(name="gan", workers=workers, epochs=EPOCHS)
    with pytest.raises(rt.TrainingError, match="The checkpoint of step 3 stands"):
        own.fit(gan(make=failing), helpers.loader())
    helpers.assert_close(own.fit(gan(), helpers.loader()).model, plain_loop()[0])


def test_each_phase_draws_its_own_numbers_alike_on_any_workers(trainer):
    def noisy(step, name):
        def call(model, batch):
            rt.context().log(name, noise := torch.rand(()))
            return step(model, [batch[0] + noise, batch[1]])

        return call

    learner = replace(gan(judge=noisy(judge, "a"), make=noisy(make, "b")), micro_batch_size=2)
    one, three = (
        trainer(workers=n, deterministic=True).fit(learner, helpers.loader()) for n in (0, 3)
    )
    helpers.assert_same_bits(one.model, three.model)
    assert scenarios.curves(one)[1]["a"] != scenarios.curves(one)[1]["b"]


def test_a_phase_that_is_never_finite_fails_although_the_other_is(trainer):
    learner = gan(make=lambda model, batch: make(model, batch) * torch.nan, every=(1, 1))
    with pytest.raises(rt.TrainingError, match=r"'maker'.*10 steps in a row"):
        trainer(epochs=5).fit(learner, helpers.loader())


def centring_inputs(model, batch):
    """A hook makes the maker mix its samples, inside its own call."""
    with model.maker.register_forward_pre_hook(lambda _, args: args[0] - args[0].mean(0)):
        return make(model, batch)


def test_check_finds_the_phase_that_mixes_samples(trainer):
    findings = trainer(workers=2).check(gan(make=centring_inputs), helpers.loader()).findings
    assert findings[0].kind == "cutting"
    outside = gan(make=lambda model, batch: make(model, [batch[0] - batch[0].mean(0)]))
    assert trainer(workers=2).check(outside, helpers.loader()).ok


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: helpers.learner(phases=phases()), "take the place of step and optimizer"),
        (lambda: rt.Learner(model=pair, phases=phases() * 2), "its own name"),
        (lambda: gan(every=(2, 3)), "give one every=1"),
        (lambda: rt.Phase("a/b", judge, helpers.sgd), "without a slash"),
        (lambda: rt.Phase("a", judge, torch.optim.SGD), "lambda model: SGD"),
        (lambda: rt.Learner(model=pair), "step=None"),
    ],
)
def test_what_cannot_run_is_refused(build, words):
    with pytest.raises(rt.ConfigError, match=words):
        build()


def freezing(model, batch):
    model.maker.requires_grad_(False)
    return judge(model, [each.clone() for each in batch])


@pytest.mark.parametrize(("workers", "strategy"), [(0, "ddp"), (2, "fsdp")])
def test_freezing_in_validation_is_undone_too(trainer, workers, strategy):
    own = trainer(workers=workers, strategy=strategy, epochs=EPOCHS)
    result = own.fit(gan(judge=freezing), helpers.loader(), helpers.loader())
    helpers.assert_close(result.model, plain_loop()[0], 1e-5)


def test_check_gives_each_phase_what_the_other_has_frozen(trainer):
    def mixing(model, batch):
        model.critic.requires_grad_(False)
        return centring_inputs(model, batch)

    findings = trainer(workers=2).check(gan(judge=freezing, make=mixing), helpers.loader()).findings
    assert findings[0].kind == "cutting"
    assert "The output of model.maker" in findings[0].message
