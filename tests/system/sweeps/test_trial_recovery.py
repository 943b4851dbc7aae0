"""Tune gets each validation's result although a trial loses a worker."""

import fault_injection
import helpers
from fault_injection import Strike
from ray import tune

import raytrainer as rt


def test_tune_gets_each_validation_despite_a_lost_worker(cluster, tmp_path):
    injector = Strike(tmp_path / "struck", fault_injection.kill, "on_validation_end", rank=1)
    quiet = {"device": "cpu", "loggers": [], "progress": "none", "storage_path": tmp_path}
    (result,) = rt.Trainer(workers=2, epochs=3, callbacks=[injector], **quiet).sweep(
        lambda config: (helpers.learner(), helpers.loader(), helpers.loader()),
        {"unused": tune.choice([1])},
    )
    assert (tmp_path / "struck-1").exists()
    assert list(result.metrics_dataframe["step"]) == [3, 6, 9]
