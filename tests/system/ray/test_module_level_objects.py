"""Models and variables at module level, which a call must leave usable and unchanged."""

import helpers
import pytest
from cases.fsdp import fit_sharded

CALLS = 0


def warming_up(model, batch):
    global CALLS
    CALLS += 1
    return helpers.mse(model, batch).loss * CALLS


def test_check_names_a_global_that_the_step_changes_and_restores_it(trainer, pool):
    report = trainer().check(helpers.learner(step=warming_up), helpers.loader(48), steps=4)
    findings = {finding.kind: finding.message for finding in report.findings}
    assert not report.ok
    assert list(findings) == ["cutting", "resume", "workers"]
    assert all("step's global CALLS" in message for message in findings.values())
    assert "rt.context().state" in findings["resume"]
    assert CALLS == 0


def test_imported_submodule_is_usable_after_fsdp_sharded_it(trainer):
    from custom_objects import on_backbone

    losses = [
        fit_sharded(trainer, helpers.loader(), model=on_backbone).metrics["train/loss"]
        for _ in range(2)
    ]
    assert losses[1] == pytest.approx(losses[0])


def test_check_leaves_classes_and_globals_of_a_script_unchanged(tmp_path, forked_scripts):
    script = """
        import helpers, torch, raytrainer as rt

        scale = 1

        class Net(torch.nn.Linear):
            calls = 0

            def forward(self, inputs):
                Net.calls += 1
                return super().forward(inputs) * scale * Net.calls

        net = Net(4, 2)
        report = rt.Trainer(device="cpu").check(helpers.learner(model=net), helpers.loader(48))
        scale = 0
        print(Net.calls, net(torch.ones(4)).tolist() == [0, 0], [f.kind for f in report.findings])
    """
    output = helpers.python(script, cwd=tmp_path).communicate()[0]
    assert output.splitlines()[-1] == "0 True ['cutting', 'resume', 'workers']", output
    assert "Net.calls" in output
