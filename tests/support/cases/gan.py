"""A small GAN that is trained in two phases, and its plain loop."""

import block_models
import helpers
import pytest
import scenarios
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LinearLR

import raytrainer as rt

EPOCHS = 3  # Each has three steps, the last with 6 samples.


def gan_model():
    """Return a generator and a critic."""
    critic = nn.Sequential(block_models.Block(2), block_models.Block(2), nn.Linear(2, 1))
    return nn.ModuleDict({"generator": block_models.Net(), "critic": critic})


def critic_step(model, batch):
    """Return the critic's loss. Leave gradients on the generator, and modify the batch."""
    fake, real = model.critic(model.generator(batch[0].mul_(2))), model.critic(batch[1])
    return F.softplus(fake).mean() + F.softplus(-real).mean()


def generator_step(model, batch):
    """Return the generator's loss, and leave a part of the critic frozen."""
    model.critic[0].requires_grad_(False)  # The trainer must undo this.
    return F.softplus(-model.critic(model.generator(batch[0]))).mean()


def decay(optimizer, total):
    """Return a linear decay over the `total` updates of a phase."""
    return LinearLR(optimizer, 1.0, 0.1, total)


def phases(critic_step=critic_step, generator_step=generator_step, every=(1, 2)):
    """Return the critic's and the generator's phase, which run at the intervals `every`."""
    return [
        rt.Phase(
            "critic", critic_step, lambda m: helpers.sgd(m.critic), scheduler=decay, every=every[0]
        ),
        rt.Phase(
            "generator",
            generator_step,
            lambda m: helpers.sgd(m.generator),
            scheduler=decay,
            every=every[1],
            clip_norm=0.1,
        ),
    ]


def gan(**steps):
    """Return the learner. The arguments are those of `phases`."""
    return rt.Learner(model=gan_model, phases=phases(**steps))


def plain_loop(every=(1, 2)):
    """Return the model and, by phase and step, the loss, samples and sum of gradients."""
    torch.manual_seed(0)
    model = gan_model()
    batches = list(helpers.loader()) * EPOCHS
    records = {"critic": {}, "generator": {}}
    optimizers = [phase.optimizer(model) for phase in phases()]
    schedulers = [decay(o, len(batches) // n) for o, n in zip(optimizers, every, strict=True)]
    for step, batch in enumerate(batches, 1):
        for phase, optimizer, scheduler in zip(
            phases(every=every), optimizers, schedulers, strict=True
        ):
            if step % phase.every == 0:
                model.requires_grad_().zero_grad()
                loss = phase.step(model, [tensor.clone() for tensor in batch])
                loss.backward()
                nn.utils.clip_grad_norm_(model[phase.name].parameters(), phase.clip_norm or 1e9)
                optimizer.step()
                scheduler.step()
                records[phase.name][step] = (
                    loss.item(),
                    len(batch[0]),
                    gradient_sum(model[phase.name]),
                )
    return model, records


def gradient_sum(part):
    """Return the sum of the absolute gradients, or None if there are none."""
    sums = [p.grad.abs().sum().item() for p in part.parameters() if p.grad is not None]
    return sum(sums) if sums else None


class LogGradients(rt.Callback):
    """Logs the sum of each part's gradients as a hook sees them."""

    def on_step_end(self, context):
        for name, part in context.model.items():
            if (total := gradient_sum(part)) is not None:
                context.log(f"{name}/gradient", total)


def assert_gan_matches_plain_loop(trainer, workers, strategy):
    """Assert the plain loop's weights, losses and gradients, and that a resume keeps the bits."""
    settings = {
        "workers": workers,
        "strategy": strategy,
        "epochs": EPOCHS,
        "callbacks": [LogGradients()],
    }
    uninterrupted, (model, records) = trainer(**settings).fit(gan(), helpers.loader()), plain_loop()
    helpers.assert_close(uninterrupted.model, model)
    rows = scenarios.curves(uninterrupted)
    for name, steps in records.items():
        for column, index in (("loss", 0), ("gradient", 2)):
            actual = {r["step"]: r[f"{name}/{column}"] for r in rows if r[f"{name}/{column}"]}
            assert actual == pytest.approx(
                {n: record[index] for n, record in steps.items()}, rel=1e-5
            )
        last = [steps[n] for n in (7, 8, 9) if n in steps]
        mean = sum(loss * count for loss, count, _ in last) / sum(record[1] for record in last)
        assert uninterrupted.metrics[f"train/{name}/loss"] == pytest.approx(mean)
    assert uninterrupted.metrics["train/loss"] == uninterrupted.metrics["train/critic/loss"]
    assert uninterrupted.warnings == []
    scenarios.assert_same_run(
        scenarios.resumed(trainer, gan(), helpers.loader(), stop=5, **settings), uninterrupted
    )


def assert_gan_survives_lost_worker(trainer, tmp_path, strategy, rank):
    """Kill `rank` in a step's second phase, and assert the uninterrupted run's result."""
    runner = trainer(workers=3, strategy=strategy, epochs=EPOCHS, callbacks=[LogGradients()])
    # A lost write would rewind the run.
    runner.checkpoints = rt.Checkpoints(every=rt.Every(steps=99))
    dying = gan(
        generator_step=scenarios.dying(generator_step, tmp_path / "died", step=6, rank=rank)
    )
    scenarios.assert_same_run(
        runner.fit(dying, helpers.loader()), runner.fit(gan(), helpers.loader())
    )
    assert (tmp_path / "died").exists()


def assert_unfinished_step_is_not_saved(trainer, workers):
    """Raise in a step's second phase, and assert that a resume gives the plain loop's weights."""

    def failing(model, batch):
        assert rt.context().step != 6
        return generator_step(model, batch)

    runner = trainer(name="gan", workers=workers, epochs=EPOCHS)
    with pytest.raises(rt.TrainingError, match="The checkpoint of step 3 stands"):
        runner.fit(gan(generator_step=failing), helpers.loader())
    helpers.assert_close(runner.fit(gan(), helpers.loader()).model, plain_loop()[0])


def centring_inputs(model, batch):
    """Mix the samples inside the generator's call, by a hook."""
    with model.generator.register_forward_pre_hook(lambda _, args: args[0] - args[0].mean(0)):
        return generator_step(model, batch)


def freezing(model, batch):
    """Return the critic's loss, and leave the generator frozen."""
    model.generator.requires_grad_(False)
    return critic_step(model, [tensor.clone() for tensor in batch])


def assert_freezing_in_validation_is_undone(trainer, workers, strategy):
    """Validate with a step that freezes the generator, and assert the plain loop's weights."""
    runner = trainer(workers=workers, strategy=strategy, epochs=EPOCHS)
    result = runner.fit(gan(critic_step=freezing), helpers.loader(), helpers.loader())
    helpers.assert_close(result.model, plain_loop()[0], 1e-5)
