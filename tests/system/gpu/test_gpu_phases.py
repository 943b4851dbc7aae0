"""Combines phases, `encode`, frozen modules and EMA over NCCL, against a plain loop on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from gpus import assert_close, block_network, loader
from torch import nn

import raytrainer as rt


def towers():
    return nn.ModuleDict({"body": block_network(), "head": nn.Linear(4, 4)})


def encode(model, batch, teacher=None):
    return model.body(batch[0]), (teacher or rt.context().frozen["teacher"])(batch[0])


def contrastive_loss(model, encoded):
    logits = model.head(encoded[0]) @ encoded[1].T
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def sgd(part):
    return lambda model: torch.optim.SGD(model[part].parameters(), 0.5)


class AverageLogger(rt.Callback):
    def on_step_end(self, context):
        if context.rank == 1:
            with context.averaged():
                context.log("sum", context.model.body[0][0].weight.detach().sum())
                context.log("picture", rt.Image(context.model.head.weight))


@pytest.mark.parametrize(
    ("strategy", "micro_batch_size"), [("ddp", None), ("zero1", 2), ("fsdp", 2)]
)
def test_phases_encode_teacher_and_ema_match_a_plain_loop(trainer, strategy, micro_batch_size):
    teacher, model, data = nn.Linear(16, 4), towers(), loader(34)
    average, optimizers = copy.deepcopy(model), [sgd(part)(model) for part in model]
    for number, batch in enumerate(data):
        for optimizer in optimizers:
            model.zero_grad()
            contrastive_loss(model, encode(model, batch, teacher)).backward()
            optimizer.step()
        for mean, raw in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(raw.data, 1 - number / (number + 10))
    learner = rt.Learner(
        model=towers,
        frozen={"teacher": teacher},
        encode=encode,
        phases=[rt.Phase(part, contrastive_loss, sgd(part)) for part in model],
        micro_batch_size=micro_batch_size,
        ema=rt.EMA(0.9),
    )
    result = trainer(workers=4, strategy=strategy, callbacks=[AverageLogger()]).fit(
        learner, data, data
    )
    assert_close(result.model, average)
    logged = rt.open_run(result.path).steps()["sum"][-1].as_py()
    assert logged == pytest.approx(average.body[0][0].weight.sum().item(), abs=1e-3)
