"""Steps that run collectives of their own (`lockstep=True`), against the plain loop.

They need torch's default process group, and so real worker processes.
"""

from functools import partial

import helpers
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from cases.batch_norm import assert_matches_plain_loop, float64_data, normed_model
from cases.two_towers import encode, make_learner
from torch import nn
from torch.utils.data import DataLoader, default_collate

import raytrainer as rt


def test_lockstep_refuses_unmatched_collectives_in_encode(trainer):
    def all_reducing(model, batch):
        torch.distributed.all_reduce(torch.ones(1))
        return encode(model, batch)

    def leaving_out_rank_1(model, batch):
        return [all_reducing(model, batch), None][rt.context().rank]

    runner, even = trainer(workers=2), helpers.loader(16)
    with pytest.raises(rt.ConfigError, match="equally many microbatches"):
        runner.fit(
            make_learner(encode=all_reducing, lockstep=True, grad_accumulation=2),
            rt.WholeBatches(even),
        )
    with pytest.raises(rt.ConfigError, match="on all workers or on none"):
        runner.fit(make_learner(encode=leaving_out_rank_1, lockstep=True), even)


def centred(model, batch):
    total = batch[0].sum(0)
    dist.all_reduce(total)
    return helpers.mse(model, (batch[0] - total / 8, batch[1]))


@pytest.mark.parametrize("workers", [0, 2])
def test_step_may_use_collectives(trainer, workers):
    data = helpers.loader(drop_last=True)
    result = trainer(workers=workers).fit(helpers.learner(step=centred, lockstep=True), data, data)
    helpers.assert_close(result.model, helpers.plain_loop([(x - x.mean(0), y) for x, y in data]))


@pytest.mark.parametrize("unreadable", [(0, 1, 6, 7), (2, 3, 4, 5)])
def test_microbatches_whose_samples_were_all_dropped_are_skipped(trainer, unreadable):
    def collate(samples):
        readable = [sample for sample in samples if sample is not None]
        return default_collate(readable) if readable else None

    rows = [None if n in unreadable else row for n, row in enumerate(helpers.regression(8))]
    data = DataLoader(rows, 8, collate_fn=collate)
    result = trainer(workers=2).fit(helpers.learner(lockstep=True, micro_batch_size=2), data, data)
    helpers.assert_close(result.model, helpers.plain_loop(data))


def test_data_that_would_hang_is_refused(trainer):
    with pytest.raises(rt.ConfigError, match="drop_last"):
        trainer(workers=2).fit(helpers.learner(step=centred, lockstep=True), helpers.loader(17))


def test_sync_batch_norm_works_on_cpus_beside_the_collectives_of_the_step(trainer):
    def step(model, batch):
        output = helpers.mse(model, batch)
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(torch.ones(1))
        return output

    model = partial(normed_model, nn.SyncBatchNorm)
    settings = {"workers": 2}
    assert_matches_plain_loop(
        trainer, float64_data(), {"lockstep": True}, settings=settings, model=model, step=step
    )


@pytest.mark.parametrize("sound", [True, False])
def test_check_compares_a_step_with_collectives_to_one_process(trainer, pool, sound):
    def step(model, batch):
        preds = model(batch[0])
        mean = preds.mean(0) if sound else preds.mean(0).detach().clone()
        if sound:
            mean = torch.distributed.nn.all_reduce(mean) / dist.get_world_size()
        return F.mse_loss(preds - mean, batch[1])

    learner = helpers.learner(step=step, lockstep=True)
    report = trainer().check(learner, helpers.loader(48), steps=4)
    assert report.ok == sound
    assert {finding.kind for finding in report.findings} == (set() if sound else {"workers"})


def test_a_metric_in_lockstep_may_need_more_than_the_early_batch(trainer):
    runner = trainer(workers=2, metrics={"valid/tenth": lambda output: output.preds[9, 0]})
    result = runner.fit(helpers.learner(lockstep=True), helpers.loader(), helpers.loader())
    assert "valid/tenth" in result.metrics
