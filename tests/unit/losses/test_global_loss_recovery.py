"""Each method for the global batch holds with the trainer's other features, and through faults."""

import example_losses
import helpers
import pytest
import scenarios
import torch
from example_losses import LOSSES, Tagger, assert_as_plain_loop, learner, loader
from torch import nn

import raytrainer as rt

METHODS = pytest.mark.parametrize("loss", ["padded", "two terms", "contrastive"])


class Dropping(Tagger):
    def forward(self, tokens):
        return super().forward(nn.functional.dropout(tokens, 0.3, self.training))


class Normalising(Tagger):
    def __init__(self):
        super().__init__()
        self.blocks.insert(1, nn.BatchNorm1d(4))


@METHODS
@pytest.mark.parametrize("micro", [None, 2])
def test_fsdp_and_a_resume(trainer, loss, micro):
    settings = {"workers": 3, "strategy": "fsdp", "epochs": 2}
    arguments = learner(loss, micro_batch_size=micro), loader(18), loader(18)
    whole = trainer(**settings).fit(*arguments)
    assert_as_plain_loop(whole, arguments[0], loader(18), epochs=2, valid=loader(18))
    scenarios.assert_same_run(scenarios.resumed(trainer, *arguments, stop=3, **settings), whole)


@METHODS
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_global_batch_norm(trainer, loss, strategy):
    data = loader(18, lengths=[1, 2, 3, 4, 4, 2, 0, 0] * 2 + [1, 3])
    own = learner(loss, model=Normalising)
    assert_as_plain_loop(trainer(workers=3, strategy=strategy).fit(own, data), own, data)


@METHODS
def test_deterministic_gives_the_same_bits_on_any_workers(trainer, loss):
    own = learner(loss, model=Dropping, micro_batch_size=2)
    one, *others = (
        trainer(workers=n, deterministic=True).fit(own, loader(18), loader(18)) for n in (0, 2, 3)
    )
    for other in others:
        scenarios.assert_same_run(other, one)


@pytest.mark.parametrize("loss", ["two terms", "contrastive"])
def test_a_lost_worker_changes_nothing(trainer, tmp_path, loss):
    step, own = learner(loss).step, trainer(workers=2, epochs=2)
    dying = scenarios.dying(step, tmp_path / "died", step=4)
    runs = [own.fit(learner(loss, model=Dropping, step=each), loader()) for each in (dying, step)]
    scenarios.assert_same_run(*runs)
    assert (tmp_path / "died").exists()


@METHODS
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_on_one_worker_hangs_nobody(trainer, loss, strategy, rank):
    def failing(*parts):
        assert (rt.context().rank, rt.context().step) != (rank, 4), "on purpose"
        return LOSSES[loss](*parts)

    with pytest.raises(rt.TrainingError, match="on purpose"):
        trainer(workers=2, strategy=strategy, epochs=2).fit(learner(failing), loader())


@pytest.mark.parametrize("losses", [("padded", "two terms"), ("padded", "contrastive")])
def test_each_phase_has_its_own_method(trainer, losses):
    parts = [lambda model: helpers.sgd(model.head), lambda model: helpers.sgd(model.blocks)]
    phases = [
        rt.Phase(name, learner(name).step, part) for name, part in zip(losses, parts, strict=True)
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


@METHODS
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_takes_the_same_method(trainer, loss, precision):
    whole, split = (
        trainer(workers=n, epochs=3).fit(learner(loss, precision=precision), loader())
        for n in (0, 2)
    )
    exact = trainer().fit(learner(loss, micro_batch_size=4), loader())
    assert (
        example_losses.methods(split)[-1].split("The loss")[1] in example_losses.methods(exact)[-1]
    )
    helpers.assert_close(split.model, whole.model, 5e-3)


@METHODS
@pytest.mark.parametrize("model", [Dropping, Normalising])
def test_a_replay_gives_the_recorded_loss(trainer, loss, model):
    own, run = learner(loss, model=model), trainer(name="r", workers=3, epochs=2)
    run.fit(own, loader(18))
    for step in (2, 5, 6):
        replay = run.replay(own, loader(18), step)
        assert (replay.warnings, replay.loss) == ([], pytest.approx(replay.recorded_loss, rel=1e-5))
        assert replay.run() == pytest.approx(replay.loss, rel=1e-6)


@pytest.mark.parametrize("loss", ["padded", "two terms", "contrastive"])
def test_a_compiled_model(trainer, loss):
    own = learner(loss, compile={"backend": "aot_eager"}, micro_batch_size=4)
    assert_as_plain_loop(trainer().fit(own, loader(24)), own, loader(24))


@METHODS
def test_running_out_of_memory_halves_the_microbatches_and_changes_nothing(trainer, loss):
    class Hungry(Tagger):
        def forward(self, tokens):
            if len(tokens) > 3 and torch.is_grad_enabled():
                raise torch.OutOfMemoryError("out of memory")
            return super().forward(tokens)

    result = trainer(workers=2).fit(learner(loss, model=Hungry, micro_batch_size="auto"), loader())
    assert_as_plain_loop(result, learner(loss), loader())


def test_a_validation_batch_that_does_not_fit_on_one_worker_is_split(trainer):
    class Hungry(Tagger):
        def forward(self, tokens):
            if len(tokens) > 5:
                raise torch.OutOfMemoryError("out of memory")
            return super().forward(tokens)

    result = trainer(workers=2).fit(learner("padded", model=Hungry), loader(), loader())
    assert_as_plain_loop(result, learner("padded"), loader(), valid=loader())
