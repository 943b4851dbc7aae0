"""Checks that a private Ray's forked workers are like new processes, and that it can do without."""

import helpers
import pytest

SCRIPT = """
    import os, random, sys, psutil
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from raytrainer.runtime.ray.connection import RayConnection

    class Probe:
        def report(self):
            preloaded = "torch._dynamo" in sys.modules
            import numpy, torch
            draws = random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()
            score = open("/proc/self/oom_score_adj").read()
            settings = score, os.getcwd(), os.environ["RAY_RAYLET_PID"], torch.get_num_threads()
            return dict(preloaded=preloaded, draws=draws, settings=settings, parent=os.getppid())

    def probe(**options):
        actor = ray.remote(Probe).options(num_cpus=0, **options).remote()
        return ray.get(actor.report.remote())

    with RayConnection(2) as connection:
        connection.connect()
        import ray

        first, second = probe(), probe()
        assert first["preloaded"] and second["preloaded"]
        assert len({*first["draws"], *second["draws"]}) == 6
        own_environment = probe(runtime_env={"env_vars": {"LEVEL": "1"}})
        assert not own_environment["preloaded"]
        assert first["settings"] == own_environment["settings"], (first, own_environment)
        processes = psutil.Process().children(recursive=True)
        psutil.Process(first["parent"]).kill()
        assert not probe()["preloaded"]
    assert not psutil.wait_procs(processes, timeout=20)[1]
"""


@pytest.mark.usefixtures("cold_start")
def test_forked_workers_match_new_ones_and_need_no_live_server(
    tmp_path,
):
    with helpers.python(SCRIPT, cwd=tmp_path) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output
