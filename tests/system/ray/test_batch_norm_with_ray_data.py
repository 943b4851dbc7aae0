"""Global BatchNorm on a Ray Data source, against the plain loop."""

import helpers
from cases.batch_norm import TOLERANCE, float64_data, normed_model

import raytrainer as rt


def test_with_ray_data_a_batch_joins_the_rows_of_all_ranks(trainer, pool):
    import ray

    def step(model, batch):
        return helpers.mse(model, [batch["x"], batch["y"]])

    rows = [{"x": x.numpy(), "y": y.numpy()} for x, y in float64_data(16).dataset]
    batches = rt.RayData(ray.data.from_items(rows, override_num_blocks=2), batch_size=16)
    result = trainer(workers=2).fit(helpers.learner(model=normed_model, step=step), batches)
    helpers.assert_close(
        result.model, helpers.plain_loop(float64_data(16, 16), model=normed_model), TOLERANCE
    )
