"""Tests that one process trains where Ray and MLflow are missing. The oracle is the plain loop."""

import helpers

TRAIN_WITHOUT_RAY = """
    import sys

    sys.modules.update(dict.fromkeys(["ray", "mlflow", "torchmetrics", "plotext"]))
    import raytrainer as rt

    assert "torch" not in sys.modules
    import helpers

    result = rt.Trainer(workers=0, loggers=[]).fit(helpers.learner(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader()))
    assert rt.Trainer(workers=0).find_lr(helpers.learner(), helpers.loader()).suggestion
    try:
        rt.Trainer(workers=2, loggers=[]).fit(helpers.learner(), helpers.loader())
    except rt.ConfigError as error:
        print(error)
"""


def test_one_process_trains_without_ray_or_mlflow(tmp_path):
    process = helpers.python(TRAIN_WITHOUT_RAY, cwd=tmp_path)
    assert process.communicate()[0].endswith("Install it, or use workers=0.\n")
