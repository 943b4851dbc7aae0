"""Context and tensor peers as real Ray workers, for what threads cannot show."""

import helpers
import pytest
import ray
import split_language_models as lm
import torch
from fault_injection import Strike, kill
from torch.utils.data import DataLoader

import raytrainer as rt


@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)], ids=["context", "tensor"])
@pytest.mark.usefixtures("ray_data_in_this_process")
def test_compiled_model_on_a_ray_dataset_survives_a_kill(tmp_path, sizes):
    rows = torch.randint(1, lm.VOCABULARY, (9, 7), generator=torch.Generator().manual_seed(0))

    def step(model, batch):
        return rt.transformers_step(model, lm.pad_right(list(batch["data"])))

    strike = Strike(tmp_path / "fault", kill, "on_step_end", step=2, rank=1)
    quiet = {"storage_path": tmp_path, "device": "cpu", "loggers": [], "progress": "none"}
    runner = rt.Trainer(**lm.layout(2, *sizes), **quiet, callbacks=[strike])
    data = rt.RayData(ray.data.from_numpy(rows.numpy()), batch_size=3)
    result = runner.fit(lm.learner(step=step, compile={"backend": "aot_eager"}), data)
    assert (tmp_path / "fault-1").exists()
    expected = lm.plain_loop("llama", DataLoader(list(rows), 3, collate_fn=lm.pad_right))
    helpers.assert_close(result.model, expected, 2e-5)
