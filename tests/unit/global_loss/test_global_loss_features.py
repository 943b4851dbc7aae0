"""Each method of combining microbatch losses holds with other features, and through faults.

The oracle is the plain loop, or an uninterrupted run.
"""

import helpers
import pytest
import scenarios
import torch
from cases.global_loss import (
    EACH_METHOD,
    WithBatchNorm,
    WithDropout,
    assert_batch_norm_matches_plain_loop,
    assert_error_in_loss_ends_the_run,
    assert_mixed_precision_keeps_method,
    assert_replay_gives_recorded_loss,
)
from example_losses import Tagger, assert_as_plain_loop, loader, make_learner

import raytrainer as rt


@EACH_METHOD
@pytest.mark.parametrize("strategy", ["ddp"])
def test_global_batch_norm_matches_the_plain_loop(trainer, loss, strategy):
    assert_batch_norm_matches_plain_loop(trainer, loss, strategy)


@EACH_METHOD
def test_deterministic_gives_the_same_bits_on_any_worker_count(trainer, loss):
    learner = make_learner(loss, model=WithDropout, micro_batch_size=2)
    single, *others = (
        trainer(workers=n, deterministic=True).fit(learner, loader(18), loader(18))
        for n in (0, 2, 3)
    )
    for other in others:
        scenarios.assert_same_run(other, single)


@pytest.mark.parametrize("loss", ["two terms", "contrastive"])
def test_lost_worker_changes_nothing(trainer, tmp_path, loss):
    step, runner = make_learner(loss).step, trainer(workers=2, epochs=2)
    dying = scenarios.dying(step, tmp_path / "died", step=4)
    runs = [
        runner.fit(make_learner(loss, model=WithDropout, step=step_function), loader())
        for step_function in (dying, step)
    ]
    scenarios.assert_same_run(*runs)
    assert (tmp_path / "died").exists()


@EACH_METHOD
@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 1)])
def test_error_on_one_rank_does_not_hang(trainer, loss, strategy, rank):
    assert_error_in_loss_ends_the_run(trainer, loss, strategy, rank)


@pytest.mark.parametrize("losses", [("padded", "two terms"), ("padded", "contrastive")])
def test_each_phase_has_its_own_method(trainer, losses):
    parts = [lambda model: helpers.sgd(model.head), lambda model: helpers.sgd(model.blocks)]
    phases = [
        rt.Phase(name, make_learner(name).step, part)
        for name, part in zip(losses, parts, strict=True)
    ]
    torch.manual_seed(0)
    model = Tagger()
    optimizers = [part(model) for part in parts]
    for batch in loader():
        for phase, optimizer in zip(phases, optimizers, strict=True):
            model.zero_grad()
            phase.step(model, batch).backward()
            optimizer.step()
    result = trainer(workers=2).fit(rt.Learner(model=Tagger, phases=phases), loader())
    helpers.assert_close(result.model, model, 1e-5)


@pytest.mark.parametrize(("loss", "precision"), [("padded", "bf16"), ("two terms", "fp16")])
def test_mixed_precision_takes_the_same_method(trainer, loss, precision):
    assert_mixed_precision_keeps_method(trainer, loss, precision)


@pytest.mark.parametrize(("loss", "model"), [("contrastive", WithBatchNorm)])
def test_replay_gives_the_recorded_loss(trainer, loss, model):
    assert_replay_gives_recorded_loss(trainer, loss, model)


@EACH_METHOD
def test_compiled_model_matches_the_plain_loop(trainer, loss):
    learner = make_learner(loss, compile={"backend": "aot_eager"}, micro_batch_size=4)
    assert_as_plain_loop(trainer().fit(learner, loader(24)), learner, loader(24))


@EACH_METHOD
def test_out_of_memory_halves_microbatches_and_keeps_the_result(trainer, loss):
    class MemoryLimited(Tagger):
        def forward(self, tokens):
            if len(tokens) > 3 and torch.is_grad_enabled():
                raise torch.OutOfMemoryError("out of memory")
            return super().forward(tokens)

    result = trainer(workers=2).fit(
        make_learner(loss, model=MemoryLimited, micro_batch_size="auto"), loader()
    )
    assert_as_plain_loop(result, make_learner(loss), loader())


def test_validation_batch_that_does_not_fit_on_one_worker_is_split(trainer):
    class MemoryLimited(Tagger):
        def forward(self, tokens):
            if len(tokens) > 5:
                raise torch.OutOfMemoryError("out of memory")
            return super().forward(tokens)

    result = trainer(workers=2).fit(make_learner("padded", model=MemoryLimited), loader(), loader())
    assert_as_plain_loop(result, make_learner("padded"), loader(), valid=loader())
