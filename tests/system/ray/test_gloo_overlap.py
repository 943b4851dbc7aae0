"""Gradient buckets that real Gloo all-reduces during the backward pass, against the plain loop."""

import helpers
import torch
import torch.nn.functional as F
from cases.batch_norm import assert_matches_plain_loop, float64_data, log_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import raytrainer as rt


def test_all_reduce_is_as_exact_over_gloo_as_through_shared_memory(trainer, monkeypatch):
    def model():  # Several buckets, so that their all-reduces start during the backward pass.
        return nn.Sequential(nn.Linear(4, 2700), nn.Linear(2700, 2700), nn.Linear(2700, 2))

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=1e-4)

    parts, transports = {"model": model, "optimizer": optimizer}, []
    for switch in ("1", "0"):
        monkeypatch.setenv("RAYTRAINER_SHARED_MEMORY", switch)
        events = helpers.Events()
        run = trainer(workers=3, progress=events, checkpoints=None)
        result = run.fit(helpers.learner(**parts), helpers.loader(17))
        helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(17), **parts))
        transports.append(events.of(rt.RunStarted)[0].device)
    assert transports == ["cpu, shared memory", "cpu, Gloo"]


def test_gradient_that_arrives_after_its_bucket_was_sent_is_kept(trainer, monkeypatch):
    def model():
        layers = [nn.Linear(4, 2600), nn.Linear(2600, 2600), nn.Linear(2600, 2)]
        return nn.Sequential(*layers)

    def step(model, batch):
        hidden = model[0](batch[0])
        preds = sum(checkpoint(model[1:], hidden * n, use_reentrant=True) for n in (1, 2))
        return F.mse_loss(preds, batch[1])

    monkeypatch.setenv("RAYTRAINER_SHARED_MEMORY", "0")
    parts = {"model": model, "step": step, "optimizer": lambda m: torch.optim.SGD(m.parameters())}
    result = trainer(workers=2, checkpoints=None).fit(rt.Learner(**parts), helpers.loader(16))
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(16), **parts))


def test_gradient_buckets_wait_for_batch_norm_exchanges(trainer, monkeypatch):
    def model():
        wide = nn.Linear(4, 400), nn.BatchNorm1d(400), nn.Linear(400, 400), nn.Linear(400, 2)
        return nn.Sequential(*wide).double()

    monkeypatch.setenv("RAYTRAINER_SHARED_MEMORY", "0")
    result = assert_matches_plain_loop(
        trainer, float64_data(18), settings={"workers": 3}, model=model
    )
    assert "Gloo" in log_of(result)
