"""Trains in a process group that torchrun or Ray Train has started, against a plain loop."""

import helpers
import pytest
import servers

import raytrainer as rt

SCRIPT = """
    import sys, helpers, raytrainer as rt

    trainer = rt.Trainer(name="r", epochs=2, device="cpu", loggers=[])
    trainer.callbacks = [helpers.At(1, lambda context: context.log("workers", context.world_size))]
    result = trainer.fit(helpers.learner(), helpers.loader(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(), epochs=2))
    assert len(trainer.predict(helpers.learner(), helpers.loader())) == 22
    replay = trainer.replay(helpers.learner(), helpers.loader(), 5)
    assert [microbatch.rank for microbatch in replay.pieces] == [0, 1]
    assert trainer.find_lr(helpers.learner(), helpers.loader(22, 22), steps=30).suggestion > 1e-3
    assert "ray" not in sys.modules
"""


@pytest.mark.parametrize(("switch", "transport"), [("1", "shared memory"), ("0", "Gloo")])
def test_under_torchrun(tmp_path, monkeypatch, switch, transport):
    monkeypatch.setenv("RAYTRAINER_SHARED_MEMORY", switch)
    output = servers.torchrun(SCRIPT, cwd=tmp_path)
    assert output.count(f"Run r: Linear on 2 workers (cpu, {transport})") == 1
    assert rt.open_run(tmp_path / "runs/r").history[0]["train/workers"] == 2


SHARDED_SCRIPT = """
    import os, helpers, block_models, torch, raytrainer as rt

    os.makedirs(folder := os.environ["RANK"], exist_ok=True)
    os.chdir(folder)  # As on machines that share no disk.
    data, expected = helpers.loader(), block_models.plain_loop(helpers.loader(), epochs=3)
    for epochs, strategy in enumerate(["fsdp", "zero1", "fsdp"], 1):
        torch.manual_seed(0)
        model = block_models.Net()
        trainer = rt.Trainer(name="r", epochs=epochs, device="cpu", strategy=strategy, loggers=[])
        trainer.fit(block_models.learner(model=model), data, data)
    helpers.assert_close(model, expected, 2e-5)
    trainer = rt.Trainer(device="cpu", strategy="fsdp")
    preds = trainer.predict(block_models.learner(model=model), data)
    torch.testing.assert_close(preds, model(data.dataset.tensors[0]))
"""


def test_sharded_under_torchrun_without_a_shared_disk(forked_scripts, tmp_path):
    servers.torchrun(SHARDED_SCRIPT, cwd=tmp_path)
    assert rt.open_run(tmp_path / "0/runs/r").checkpoint().step == 9
    assert list(tmp_path.glob("1/*")) == []


RAY_DATA_SCRIPT = """
    import sys, helpers, numpy, ray_datasets, ray, torch, raytrainer as rt

    ray.init(sys.argv[1], log_to_driver=False)
    learner = helpers.learner(step=lambda model, rows: helpers.mse(model, (rows["x"], rows["y"])))
    for max_steps in (3, None):
        trainer = rt.Trainer(name="r", epochs=2, max_steps=max_steps, device="cpu", loggers=[])
        result = trainer.fit(learner, rt.RayData(ray_datasets.ranged(40, 3), batch_size=8))
    rows = ray_datasets.features()({"id": numpy.arange(40)})
    batches = list(zip(*(torch.from_numpy(rows[name]).split(8) for name in "xy")))
    helpers.assert_close(result.model, helpers.plain_loop(batches, epochs=2))
"""


def test_ray_data_resumes_within_an_epoch_under_torchrun(cluster, forked_scripts, tmp_path):
    output = servers.torchrun(RAY_DATA_SCRIPT, cluster.address, cwd=tmp_path)
    assert "Resuming r at step 3: Linear on 2 workers" in output


def test_ray_train_gets_the_metrics_and_checkpoints(cluster, tmp_path):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    def train():
        trainer = rt.Trainer(storage_path=tmp_path / "runs", epochs=2, loggers=[], progress="none")
        trainer.fit(helpers.learner(), helpers.loader(), helpers.loader())

    result = TorchTrainer(
        train,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(name="r", storage_path=str(tmp_path / "ray")),
    ).fit()
    expected = helpers.plain_loop(helpers.loader(), epochs=2)
    helpers.assert_close(rt.load_weights(helpers.linear(), result.checkpoint), expected)
    assert result.metrics == pytest.approx(rt.open_run(tmp_path / "runs/r").history[-1])


PEERS_SCRIPT = """
    import os, helpers, pytest, split_mlp, raytrainer as rt

    def fit(**settings):
        trainer = rt.Trainer(name="r", device="cpu", loggers=[], **settings)
        return trainer.fit(split_mlp.learner(), helpers.loader())

    with pytest.raises(rt.ConfigError, match="multiple of 4 workers, but the launcher has started"):
        fit(context_parallel=2, tensor_parallel=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_WORLD_SIZE", "1" if os.environ["RANK"] == "1" else "2")
        with pytest.raises(rt.ConfigError, match="on each machine"):
            fit(tensor_parallel=2)
    result = fit(tensor_parallel=split_mlp.TWO_PEERS)
    split_mlp.assert_matches_plain_loop(result.model, helpers.loader())
"""


def test_every_rank_refuses_a_launch_without_whole_sets_of_peers(forked_scripts, tmp_path):
    servers.torchrun(PEERS_SCRIPT, cwd=tmp_path)
