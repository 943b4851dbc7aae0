"""Tests sweeps on the real Ray Tune. The oracle for a trial's weights is a plain loop."""

import json
import os
import re
import threading

import helpers
import pytest
import ray
import ray.data
import split_mlp
import torch
import yaml
from mlflow import MlflowClient
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from ray.tune.search.optuna import OptunaSearch
from torch.utils.data import DataLoader, TensorDataset

import raytrainer as rt


@pytest.fixture(scope="module", autouse=True)
def _leave_four_cpus(cluster):
    """Reserve half of the cluster, so that trials must queue and reuse their processes."""
    group = ray.util.placement_group([{"CPU": 4}])
    ray.get(group.ready())
    yield
    ray.util.remove_placement_group(group)


@pytest.fixture
def sweeper(tmp_path):
    """Return a function that builds a quiet trainer, whose sweep is named "sweep"."""
    quiet = {"device": "cpu", "loggers": [], "progress": "none", "name": "sweep", "epochs": 2}
    return lambda **settings: rt.Trainer(storage_path=tmp_path, **quiet | settings)


def sgd_with_lr(lr):
    return lambda model: torch.optim.SGD(model.parameters(), lr)


def build(config):
    return helpers.learner(optimizer=sgd_with_lr(config["lr"])), helpers.loader(), helpers.loader()


def trials(tmp_path):
    return [rt.open_run(path) for path in sorted(tmp_path.glob("sweep/trial-*"))]


def test_grid_matches_plain_loops_reuses_workers_and_leaves_no_actor(sweeper, tmp_path, capfd):
    notes, rates = helpers.Notes(tmp_path / "notes"), [0.01, 0.1, 0.02, 0.03]

    class DetectLeaks(rt.Callback):
        used = False

        def on_start(self, context):
            notes.add(os.getpid(), int(self.used or "LEFT_BY_A_TRIAL" in os.environ))
            self.used, os.environ["LEFT_BY_A_TRIAL"] = True, "1"

    uri, before = f"sqlite:///{tmp_path}/mlflow.db", helpers.ray_things()
    trainer = sweeper(workers=2, loggers=[rt.MLflow(uri)], callbacks=[DetectLeaks()])
    grid = trainer.sweep(build, {"lr": tune.grid_search(rates)})

    assert (len(grid), grid.num_errors, grid.get_best_result().config) == (4, 0, {"lr": 0.1})
    for result in grid:
        expected = helpers.plain_loop(
            helpers.loader(), optimizer=sgd_with_lr(result.config["lr"]), epochs=2
        )
        helpers.assert_close(rt.load_weights(helpers.linear(), result.checkpoint), expected)
    pids, leaks = zip(*notes.rows(), strict=True)
    assert (len(pids), any(leaks)) == (8, False)
    assert len(set(pids)) <= 4
    helpers.wait_until(lambda: helpers.ray_things() <= before)

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("raytrainer").experiment_id])
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    children = [r for r in runs if r.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert sorted(float(run.data.params["lr"]) for run in children) == sorted(rates)
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert not re.search("Configuration for|retried|trial-", "".join(capfd.readouterr()))


def test_trials_train_with_fsdp(sweeper):
    grid = sweeper(workers=2, strategy="fsdp").sweep(build, {"lr": tune.grid_search([0.01, 0.1])})
    for result in grid:
        expected = helpers.plain_loop(
            helpers.loader(), optimizer=sgd_with_lr(result.config["lr"]), epochs=2
        )
        helpers.assert_close(rt.load_weights(helpers.linear(), result.checkpoint), expected)
    assert (len(grid), grid.num_errors) == (2, 0)


def test_trial_larger_than_the_cluster_is_rejected(sweeper):
    with pytest.raises(rt.ConfigError, match=r"needs 9 workers.*has 8 CPU"):
        sweeper(workers=9).sweep(build, {"lr": 0.1})


def test_asha_stops_a_trial_with_a_checkpoint_and_a_failed_trial_is_isolated(sweeper, tmp_path):
    def failing_build(config):
        if config["lr"] < 0:
            raise ValueError("a negative rate")
        return build(config)

    # Three workers in four CPUs: one trial at a time, so that ASHA's order is known.
    grid = sweeper(workers=3, epochs=4).sweep(
        failing_build,
        {"lr": tune.grid_search([0.1, 0.001, -1])},
        scheduler=ASHAScheduler(max_t=9, reduction_factor=2),
    )
    assert "a negative rate" in str(*grid.errors)
    good, weak = (rt.open_run(result.path) for result in grid if not result.error)
    assert (good.status, good.checkpoints[-1].epoch) == ("completed", 4)
    assert (weak.status, weak.reason) == ("interrupted", "stopped by Tune")
    assert weak.checkpoints[-1].epoch == len(weak.history) == 1


def test_optuna_chooses_the_configs(sweeper):
    search = OptunaSearch(points_to_evaluate=[{"lr": 0.1}], seed=0)
    space = {"lr": tune.loguniform(1e-4, 0.1)}
    grid = sweeper(workers=0).sweep(build, space, samples=2, search=search)
    assert (len(grid), grid.get_best_result().config) == (2, {"lr": 0.1})


def test_pbt_copies_the_weights_and_applies_the_new_rate(sweeper):
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        custom_explore_fn=lambda config: {"lr": 0.05},
        quantile_fraction=0.5,
        synch=True,
    )
    space = {"lr": tune.grid_search([0.1, 0.0001])}
    grid = sweeper(workers=1, epochs=3).sweep(build, space, scheduler=scheduler)
    (copy,) = (result for result in grid if result.config["lr"] == 0.05)
    source = helpers.plain_loop(helpers.loader(), optimizer=sgd_with_lr(0.1), epochs=2)
    expected = helpers.plain_loop(
        helpers.loader(), model=lambda: source, optimizer=sgd_with_lr(0.05)
    )
    helpers.assert_close(rt.load_weights(helpers.linear(), copy.checkpoint), expected)
    assert grid.num_errors == 0


def test_same_name_resumes_an_interrupted_sweep(sweeper, tmp_path):
    reached, notes = tmp_path / "reached", helpers.Notes(tmp_path / "notes")

    class WaitForStop(rt.Callback):
        def on_step_end(self, context):
            notes.add(context.step)
            if context.step == 4 and helpers.once(reached):
                helpers.wait_until(lambda: any(tmp_path.glob("sweep/trial-*/stop.json")))

    space = {"lr": tune.grid_search([0.1, 0.05])}
    trainer = sweeper(workers=0, epochs=40, callbacks=[WaitForStop()])
    threading.Thread(
        target=lambda: helpers.wait_until(reached.exists) and trainer.interrupter.stop("later")
    ).start()
    trainer.sweep(build, space)
    assert "interrupted" in {run.status for run in trials(tmp_path)}

    grid = trainer.sweep(build, space)
    assert [run.status for run in trials(tmp_path)] == ["completed"] * 2
    assert len(notes.rows()) == 2 * 120
    for result in grid:
        expected = helpers.plain_loop(
            helpers.loader(), optimizer=sgd_with_lr(result.config["lr"]), epochs=40
        )
        helpers.assert_close(rt.load_weights(helpers.linear(), result.checkpoint), expected)


def test_as_trainable_runs_in_a_plain_tuner_on_ray_data(sweeper, tmp_path):
    def from_ray_data(config):
        def step(model, batch):
            rt.context().log("id", batch["id"].double().mean())
            return model(torch.ones(1, 4)).sum()

        data = rt.RayData(ray.data.range(11), batch_size=4)
        return helpers.learner(step=step, optimizer=sgd_with_lr(config["lr"])), data, data

    run = tune.RunConfig(storage_path=str(tmp_path / "tune"), verbose=0)
    trainable = sweeper(workers=2, epochs=1).as_trainable(from_ray_data)
    (result,) = tune.Tuner(trainable, param_space={"lr": 0.1}, run_config=run).fit()
    assert [result.metrics[f"{split}/id"] for split in ("train", "valid")] == pytest.approx([5, 5])


def test_settings_vary_the_trainer(sweeper):
    def lazy_build(config):  # It reads `threads` only when the optimizer is built.
        return helpers.learner(
            optimizer=lambda model: config["threads"] and helpers.sgd(model)
        ), *data

    data = helpers.loader(), helpers.loader()
    space = {"seed": tune.grid_search([1, 2]), "threads": tune.grid_search([1])}
    vary = lambda config: {"seed": config["seed"] + 1, "max_steps": 3 * config["seed"]}  # noqa: E731
    for result in sweeper(workers=0).sweep(lazy_build, space, settings=vary):
        seed = result.config["seed"]
        expected = helpers.plain_loop(helpers.loader(), seed=seed + 1, epochs=seed)
        helpers.assert_close(rt.load_weights(helpers.linear(), result.checkpoint), expected)
    with pytest.raises(rt.TrainingError) as raised:
        sweeper(name="other", workers=0).sweep(
            lazy_build, {}, settings=lambda config: {"workers": 2}
        )
    assert "'workers': it cannot vary" in str(raised.value.__cause__)


def test_unread_seed_sets_the_trainer_seed_and_config_is_a_plain_dict(sweeper, tmp_path):
    def rows(config):
        return helpers.loader(2 * config["epochs"])

    def dumping_build(config):
        (tmp_path / f"{os.getpid()}.yaml").write_text(yaml.safe_dump(config))
        return helpers.learner(), rows(config), rows(config)

    grid = sweeper(workers=0).sweep(dumping_build, {"epochs": 3, "seed": tune.grid_search([1, 2])})
    for result in grid:
        expected = helpers.plain_loop(helpers.loader(6), seed=result.config["seed"], epochs=2)
        helpers.assert_close(rt.load_weights(helpers.linear(), result.checkpoint), expected)
    assert (len(grid), next(tmp_path.glob("*.yaml")).read_text()[:15]) == (2, "epochs: 3\nseed:")


def test_resume_rejects_another_job(sweeper, tmp_path):
    rows, space = (
        tmp_path / "rows.pt",
        {"lr": tune.loguniform(0.01, 0.1), "n": tune.grid_search([1])},
    )
    torch.save(helpers.regression().tensors, rows)

    def build_from_file(step):
        def from_file(config):
            data = DataLoader(TensorDataset(*torch.load(rows)), 8)
            return helpers.learner(step=step, optimizer=sgd_with_lr(config["lr"])), data, data

        return from_file

    original = build_from_file(helpers.mse)

    def assert_rejected(words, function=original, space=space, samples=1, **settings):
        with pytest.raises(rt.ConfigError, match=f'{words}.*"restart".*"resume"'):
            sweeper(workers=0, **settings).sweep(function, space, samples=samples)
        assert helpers.stored_bytes(tmp_path / "sweep") == before

    (first,) = sweeper(workers=0).sweep(build_from_file(helpers.mse), space)
    (again,) = sweeper(workers=0).sweep(build_from_file(helpers.mse), space)
    assert again.config == first.config
    before = helpers.stored_bytes(tmp_path / "sweep")
    assert_rejected("space: lr differs", space=space | {"lr": tune.uniform(0.01, 0.1)})
    assert_rejected("space: n differs", space=space | {"n": tune.grid_search([1, 2])})
    assert_rejected("samples was 1, and is now 2", samples=2)
    assert_rejected("epochs was 2, and is now 3", epochs=3)
    assert_rejected(
        "build.step differs", build_from_file(lambda model, batch: model(batch[0]).sum())
    )
    torch.save([-tensor for tensor in helpers.regression().tensors], rows)
    assert_rejected("train: the set of rows")
    (forced,) = sweeper(workers=0, if_exists="resume").sweep(
        build_from_file(helpers.mse), space, samples=2
    )
    assert forced.config == first.config


def test_damaged_sweep_file_is_rejected_until_the_user_vouches_for_the_sweep(sweeper, tmp_path):
    space, path = {"lr": tune.loguniform(0.01, 0.1)}, tmp_path / "sweep/sweep.json"
    (first,) = sweeper(workers=0).sweep(build, space)
    stored = json.loads(path.read_text())
    wrong_types = [{"id": None}, {"identity": []}, {"identity": {"space": 1}}, {"settings": 2}]
    for text in ["", "{}", *(json.dumps(stored | change) for change in wrong_types)]:
        path.write_text(text)
        before = helpers.stored_bytes(path.parent)
        with pytest.raises(rt.ConfigError, match=r'sweep.json.*"resume".*"restart"'):
            sweeper(workers=0).sweep(build, {"lr": tune.uniform(1, 2)})
        assert helpers.stored_bytes(path.parent) == before
    (trial_job,) = path.parent.glob("trial-*/job.json")
    trial_job.write_text('{"settings": []}')  # A finished trial has no more use for it.
    for if_exists in ("resume", "auto"):
        (again,) = sweeper(workers=0, if_exists=if_exists).sweep(build, space)
        assert again.config == first.config
    assert [backup.read_text() for backup in path.parent.glob("damaged/*")] == [text]


def test_failed_trial_is_retried_with_the_fixed_code(sweeper):
    def failing_build(config):
        assert config["lr"] > 0.05
        return build(config)

    space = {"lr": tune.grid_search([0.1, 0.01])}
    assert sweeper(workers=0).sweep(failing_build, space).num_errors == 1
    assert sweeper(workers=0).sweep(build, space).num_errors == 0


def test_each_trial_reserves_bundles_for_its_own_tensor_peers(sweeper):
    def settings(config):
        return {"tensor_parallel": rt.TensorParallel(config["peers"], split_mlp.PLAN)}

    def build_mlp(config):
        return split_mlp.learner(), helpers.loader(), helpers.loader()

    trainer = sweeper(workers=2)
    trainable = trainer.as_trainable(build_mlp, settings)
    requests = [trainable.default_resource_request({"peers": size}) for size in (1, 2)]
    assert [request.bundles[1:] for request in requests] == [[{"CPU": 1}] * 2, [{"CPU": 2}]]
    grid = trainer.sweep(build_mlp, {"peers": tune.grid_search([1, 2])}, settings=settings)
    assert (len(grid), grid.num_errors) == (2, 0)
    for result in grid:
        model = rt.load_weights(split_mlp.model(), result.checkpoint)
        split_mlp.assert_matches_plain_loop(model, helpers.loader(), epochs=2)
