"""Under torchrun, the traceback of any rank is stored with the run."""

import servers
from cases.tracebacks import assert_stored

FAILING = """
    import helpers, raytrainer as rt

    def lookup():
        raise KeyError("https://me:hunter2@host/row")

    def step(model, batch):
        if rt.context().step == 2 and rt.context().rank == rt.context().world_size - 1:
            lookup()
        return helpers.mse(model, batch)

    trainer = rt.Trainer(name="r", device="cpu", loggers=[])
    try:
        trainer.fit(helpers.learner(step=step), helpers.loader())
    except rt.TrainingError:
        pass
"""


def test_traceback_of_another_rank_is_stored(tmp_path, capsys):
    servers.torchrun(FAILING, cwd=tmp_path)
    assert_stored(tmp_path / "runs/r", capsys)
