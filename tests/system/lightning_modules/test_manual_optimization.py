"""Tests that manual optimization gives what Lightning's `Trainer` gives, or is refused by name."""

import copy

import helpers
import lightning
import pytest
import scenarios
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.demos.boring_classes import ManualOptimBoringModel
from lightning_oracle import assert_like_lightning, classes, lightning_fit, lightning_trainer
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

import raytrainer as rt


def compare(trainer, module, *, workers=2, fields=None, **settings):
    """Train `module` here and under Lightning, and assert that the results are the same."""
    train = classes(18)  # The last batch leaves one of three workers without a sample.
    expected = lightning_fit(module, train, max_epochs=3)
    learner = rt.from_lightning(module, **fields) if fields else module
    result = trainer(workers=workers, epochs=3, **settings).fit(learner, train)
    assert_like_lightning(result, expected, 1e-4)
    assert result.model.seen == expected.module.seen
    return result, expected


def judge(scores, is_real):
    return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, is_real))


class Gan(lightning.LightningModule):
    """Has a generator and a critic with BatchNorm, and notes the counters after each batch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.seen = False, []
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.generator = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 4))
            self.critic = nn.Sequential(
                nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1)
            )

    def fake(self, batch):
        return self.generator(batch[0].flip(1).sin())

    def critic_loss(self, batch, fake):
        return judge(self.critic(batch[0]), 1) + judge(self.critic(fake.detach()), 0)

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        optimizers = [SGD(part.parameters(), 0.1, 0.5) for part in (self.generator, self.critic)]
        return optimizers, [
            lr_scheduler.ExponentialLR(optimizers[1], 0.9),
            lr_scheduler.ExponentialLR(optimizers[0], 0.8),
        ]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        rates = [optimizer.param_groups[0]["lr"] for optimizer in self.optimizers()]
        self.seen.append((self.global_step, *rates, sorted(outputs)))


class Toggling(Gan):
    """Trains the generator first, toggles, and clears the gradients after each step."""

    def training_step(self, batch):
        for_generator, for_critic = self.optimizers()
        self.toggle_optimizer(for_generator)
        self.generated_imgs = self.fake(batch)
        self.log("g_loss", loss := judge(self.critic(self.generated_imgs), 1))
        self.manual_backward(loss)
        for_generator.step()
        for_generator.zero_grad()
        self.untoggle_optimizer(for_generator)
        with self.toggled_optimizer(for_critic):
            self.log("d_loss", loss := self.critic_loss(batch, self.fake(batch)))
            self.manual_backward(loss)
            for_critic.step()
            for_critic.zero_grad()

    def on_train_epoch_end(self):
        self.lr_schedulers()[0].step()


class CriticFirst(Gan):
    """Trains the second optimizer first, and computes the fake batch once."""

    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        fake = self.fake(batch)
        self.update(for_critic, d_loss := self.critic_loss(batch, fake))
        self.log("between", float(self.global_step))
        self.update(for_generator, g_loss := judge(self.critic(fake), 1))
        self.mean.update(fake.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.log_dict({"g_loss": g_loss, "d_loss": d_loss}, on_epoch=True)
        for scheduler in self.lr_schedulers():
            scheduler.step()
        self.log("rate", for_generator.param_groups[0]["lr"])
        return g_loss


class Rarely(Gan):
    """Clips, steps the generator in every third batch, and has a mean over some samples."""

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        fake, weights = self.fake(batch), batch[1] + 1.0
        self.critic.zero_grad()
        self.manual_backward(real := (self.critic(batch[0])[:, 0] * weights).sum() / weights.sum())
        self.manual_backward(other := judge(self.critic(fake.detach()), 0))
        self.clip_gradients(for_critic, gradient_clip_val=0.2, gradient_clip_algorithm="norm")
        for_critic.step()
        loss = judge(self.critic(fake), 1)
        if batch_idx % 3 == 1:
            self.update(for_generator, loss)
        self.log_dict({"g_loss": loss, "d_loss": real + other, "total": fake.sum()})

    def on_before_optimizer_step(self, optimizer):
        gradient = optimizer.param_groups[0]["params"][-1].grad
        self.seen.append((self.global_step, round(gradient.norm().item(), 3)))


class OneGraph(Gan):
    """Runs both backward passes through one graph, before either step."""

    def __init__(self):
        super().__init__()
        self.critic[2] = nn.PReLU()  # Its backward pass reads its weight.

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        self.zero_grad()
        scores = self.critic(self.fake(batch))
        self.manual_backward(judge(scores, 0), retain_graph=True)
        for_generator.zero_grad()
        self.manual_backward((scores - batch[1][:, None]).square().mean())
        for_critic.step()
        for_generator.step()


class Relativistic(Gan):
    """Has losses that relate the samples, and steps with closures."""

    def training_step(self, batch, batch_idx):
        def closure(optimizer, sign):
            scores = self.critic(self.fake(batch)) - self.critic(batch[0]).mean()
            optimizer.zero_grad()
            self.manual_backward(judge(sign * scores, 1))

        for_generator, for_critic = self.optimizers()
        for_critic.step(closure=lambda: closure(for_critic, -1))
        for_generator.step(closure=lambda: closure(for_generator, 1))


class OneCall(Gan):
    """Has a loss that relates the samples, on a call that spans both optimizers' parameters."""

    def __init__(self):
        super().__init__()
        del self.generator[1], self.critic[1]

    def forward(self, inputs):
        return self.critic(self.generator(inputs))

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        scores = self(batch[0])
        self.manual_backward((scores @ scores.T - batch[1]).logsumexp(1).mean())
        for optimizer in self.optimizers():
            optimizer.step()


class Single(Gan):
    """Has one optimizer, which leaves out some batches, and a scheduler that watches the loss."""

    def training_step(self, batch, batch_idx):
        loss = judge(self.critic(self.fake(batch)), 1) * (1 + batch_idx)
        if batch_idx != 1:
            self.update(self.optimizers(), loss)
            self.lr_schedulers().step(loss.detach())
        self.log("train_loss", loss)

    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), 0.1, 0.5)
        return [optimizer], [lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append((self.global_step, self.optimizers().param_groups[0]["lr"]))


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        *((kind, workers) for kind in (Toggling, CriticFirst, Rarely) for workers in (0, 3)),
        (OneGraph, 2),
        (Relativistic, 2),
        (Single, 3),
    ],
)
def test_manual_optimization_is_as_under_lightning(trainer, kind, workers):
    compare(trainer, kind(), workers=workers)


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"compile": {"backend": "eager"}}, {}),
        ({"grad_checkpointing": (nn.Linear,)}, {}),
        ({}, {"strategy": "zero1"}),
    ],
)
def test_further_settings_apply(trainer, fields, settings):
    compare(trainer, CriticFirst(), fields=fields, **settings)


def test_mixed_precision_casts_the_updated_weights_anew(trainer):
    expected = lightning_fit(CriticFirst(), classes(8), max_epochs=1, precision="bf16-mixed")
    result = trainer().fit(rt.from_lightning(CriticFirst(), precision="bf16"), classes(8))
    assert result.metrics["train/g_loss_step"] == pytest.approx(expected.values["g_loss_step"][0])


def test_microbatches_add_up(trainer):
    module = Rarely()
    del module.generator[1], module.critic[1]
    compare(trainer, module, fields={"micro_batch_size": 2})


def test_no_call_is_recomputed_through_updated_weights(trainer):
    compare(trainer, OneCall(), fields={"micro_batch_size": 2})


def test_lightnings_own_demo_trains(trainer):
    module, train = ManualOptimBoringModel(), DataLoader(torch.randn(10, 32), batch_size=4)
    expected = lightning_fit(module, train, train, max_epochs=2)
    assert_like_lightning(trainer(workers=2, epochs=2).fit(module, train, train), expected)


@pytest.mark.parametrize("kind", [CriticFirst, Rarely])
def test_a_resumed_run_is_as_under_lightning(trainer, kind):
    stopping = trainer(name="run", epochs=3, callbacks=[helpers.stop_at(4)])
    assert stopping.fit(kind(), classes(18)).steps == 4
    compare(trainer, kind(), name="run")


def test_ckpt_files_continue_both_ways(trainer, tmp_path):
    whole = lightning_fit(CriticFirst(), classes(), max_epochs=3).module
    lightning_fit(CriticFirst(), classes(), max_epochs=1).trainer.save_checkpoint(
        theirs := tmp_path / "theirs.ckpt"
    )
    result = trainer(workers=2, epochs=2).fit(CriticFirst(), classes(), resume_from=theirs)
    assert result.model.seen == whole.seen[3:6]
    result.export(ours := tmp_path / "ours.ckpt")
    lightning_trainer(max_epochs=3).fit(module := CriticFirst(), classes(), ckpt_path=ours)
    assert module.seen == whole.seen[6:]
    helpers.assert_close(module, whole, 1e-4)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_worker_lost_between_two_updates_changes_nothing(trainer, tmp_path, rank):
    die = scenarios.dying(lambda: None, tmp_path / "died", step=5, rank=rank)

    class Module(OneGraph):
        def training_step(self, batch, batch_idx):
            is_ours = self.global_step and not isinstance(self.trainer, lightning.Trainer)
            if is_ours and rt.context().phase == "optimizer_0":
                die()
            super().training_step(batch, batch_idx)

    compare(trainer, Module(), workers=3, checkpoints=rt.Checkpoints(every=rt.Every(steps=99)))
    assert (tmp_path / "died").exists()


def test_both_updates_see_the_same_noise(trainer):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.sums = nn.ParameterList([torch.zeros(4), torch.zeros(4)])

        def training_step(self, batch):
            noise = torch.randn_like(batch[0])
            for optimizer, total in zip(self.optimizers(), self.sums, strict=True):
                Gan.update(self, optimizer, (noise * total).mean())

        def configure_optimizers(self):
            return [SGD([total], 1) for total in self.sums]

    first, second = trainer(workers=2).fit(Module(), classes()).model.sums
    assert first.all()
    assert torch.equal(first, second)


def test_finding_the_order_changes_nothing(trainer):
    from raytrainer.lightning.arguments import fit_arguments

    module, generator = CriticFirst(), torch.Generator()
    train = DataLoader(classes().dataset, 8, shuffle=True, generator=generator)
    before = copy.deepcopy(module), generator.get_state(), torch.get_rng_state()
    with fit_arguments(trainer(), module, train, None) as arguments:
        assert [phase.name for phase in arguments.learner.phases] == ["optimizer_1", "optimizer_0"]
    helpers.assert_same_bits(module, before[0])
    assert torch.equal(generator.get_state(), before[1])
    assert torch.equal(torch.get_rng_state(), before[2])


def test_a_stream_is_not_read_to_find_the_order(trainer):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(classes().dataset)

    expected = lightning_fit(Toggling(), classes(), max_epochs=1)
    assert_like_lightning(trainer().fit(Toggling(), DataLoader(Stream(), 8)), expected, 1e-4)
    with pytest.raises(rt.RaytrainerError, match="in the order of their steps"):
        trainer().fit(CriticFirst(), DataLoader(Stream(), 8))


def faulty(before=None, between=None, after=None):
    """Return a GAN that calls these with itself and the batch, around its generator's step."""

    class Module(Gan):
        def training_step(self, batch, batch_idx):
            for_generator, for_critic = self.optimizers()
            self.update(for_critic, self.critic_loss(batch, self.fake(batch)))
            (before or type(self).clear)(self, batch)
            self.manual_backward(loss := judge(self.critic(self.fake(batch)), 1))
            (between or slice)(self, loss)
            for_generator.step()
            (after or slice)(self, batch)

        def clear(self, batch):
            self.generator.zero_grad()

    return Module()


def clip_and_add(self, loss):
    self.clip_gradients(self.optimizers()[0], 0.1)
    self.manual_backward(loss * 2)


REFUSED = {
    "an earlier batch has left": {"before": slice},
    "uses a tensor's grad": {
        "between": lambda self, _: nn.utils.clip_grad_norm_(self.generator.parameters(), 1)
    },
    "changes a parameter": {"before": lambda self, _: self.critic[0].weight.data.clamp_(-1, 1)},
    "uses the updated parameters": {"after": lambda self, batch: self.fake(batch)},
    "optimizer 1 twice": {"between": lambda self, _: self.optimizers()[1].step()},
    "scheduler before its optimizer": {"between": lambda self, _: self.lr_schedulers()[1].step()},
    "between clip_gradients and": {"between": clip_and_add},
    "changes a loss in place": {"between": lambda self, loss: loss.mul_(2)},
    "only some parameters": {"between": lambda self, _: self.generator[0].zero_grad()},
    "create_graph": {"between": lambda self, loss: self.manual_backward(loss, create_graph=True)},
    "leaves requires_grad changed": {"after": lambda self, _: self.critic.requires_grad_(False)},
    "sets an optimizer's momentum": {
        "after": lambda self, _: self.optimizers()[0].param_groups[0].update(momentum=0.1)
    },
    "different parts of a batch": {
        "between": lambda self, loss: self.clip_gradients(self.optimizers()[0], loss.item())
    },
}


@pytest.mark.parametrize("message", REFUSED)
def test_the_error_names_what_is_not_supported(trainer, message):
    with pytest.raises(rt.RaytrainerError, match=message):
        trainer(workers=2).fit(faulty(**REFUSED[message]), classes())


@pytest.mark.parametrize(
    ("message", "kind", "fields", "settings"),
    [
        ("FSDP", Toggling, {}, {"strategy": "fsdp"}),
        ("manually with tensor_parallel=2", Toggling, {}, {"workers": 2, "tensor_parallel": 2}),
        ("grad_accumulation", ManualOptimBoringModel, {"grad_accumulation": 2}, {}),
        ("clip_norm", Toggling, {"clip_norm": 1.0}, {}),
        ("activation checkpointing", OneGraph, {"grad_checkpointing": (nn.Linear,)}, {}),
    ],
)
def test_settings_that_cannot_be_right_are_refused(trainer, message, kind, fields, settings):
    with pytest.raises(rt.RaytrainerError, match=message):
        trainer(**settings).fit(rt.from_lightning(kind(), **fields), classes())
