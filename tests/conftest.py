"""Isolates the tests, and shares one Ray, one set of warm workers and one of each server.

Ray's worker processes are forked from a process that has the libraries imported: see
support/fork_server.py, and the fixtures `cold_start` and `forked_scripts`.
"""

import contextlib
import gc
import importlib
import os
import shutil
import signal
import sys
import tempfile
import uuid
from pathlib import Path
from types import SimpleNamespace

import fork_server
import pytest

TESTS = Path(__file__).parent
_FORK_SERVER = pytest.StashKey[str]()

pytest.register_assert_rewrite("recovery_checks")


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start no process from the fork server")


def pytest_configure(config):
    cleanup = contextlib.ExitStack()
    config.add_cleanup(cleanup.close)
    home = tempfile.mkdtemp(prefix="rt-")  # Short, since Ray's sockets lie under it.
    cleanup.callback(shutil.rmtree, home, ignore_errors=True)
    _isolate(home)
    # Without bytecode files, each of hundreds of processes would compile the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    if not config.getoption("cold") and cleanup.enter_context(
        fork_server.running(home, os.environ)
    ):
        config.stash[_FORK_SERVER] = os.environ["FORK_SERVER"]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the libraries that the test files import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under pytest-xdist, give all tests that use Ray to one process, and keep files together."""
    if not hasattr(config, "workerinput"):
        return
    for item in items:
        uses_ray = item.path.is_relative_to(TESTS / "integration") or "cluster" in item.fixturenames
        item.add_marker(pytest.mark.xdist_group("ray" if uses_ray else item.path.stem))


def pytest_terminal_summary(terminalreporter, config):
    """Show why the fork server has declined processes, since each of them costs seconds."""
    if address := config.stash.get(_FORK_SERVER, None):
        lines = Path(address).with_suffix(".log").read_text().splitlines()
        for line in dict.fromkeys(lines):
            terminalreporter.write_line(f"fork server: {line}")


def _isolate(home):
    """Keep the tests from finding the developer's own Ray, MLflow or cloud account."""
    # With this file Ray does not ask cloud metadata addresses where it runs.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    for name in list(os.environ):
        if name.startswith(("RAY_", "MLFLOW_", "AWS_", "WANDB_", "RAYTRAINER_", "FORK_SERVER")):
            del os.environ[name]
    # Under nohup or `&` these signals are ignored. Children inherit that, but not a handler.
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    simulator = [TESTS / "fakecuda"] if "FAKECUDA" in os.environ else []
    os.environ.update(
        HOME=home,
        RAY_TMPDIR=home,
        PYTHONPATH=os.pathsep.join(map(str, [TESTS.parent, TESTS / "support", *simulator])),
        OMP_NUM_THREADS="1",
        RAY_DATA_PARQUET_FOOTER_NUM_ACTORS="1",  # Else each read starts eight processes.
        TORCHINDUCTOR_COMPILE_THREADS="1",  # Else compiling starts a pool that imports torch.
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Despite its name: listen on loopback only.
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        WANDB_ERROR_REPORTING="false",
        WANDB_BASE_URL="http://127.0.0.1:9",
        HF_HUB_OFFLINE="1",
        AWS_EC2_METADATA_DISABLED="true",
    )


@pytest.fixture
def cold_start(monkeypatch):
    """Starts the workers of any Ray that the test itself starts as a user's do.

    It is for tests of process trees, imports or memory. The shared Ray is not affected.
    """
    monkeypatch.delenv("FORK_SERVER", raising=False)


@pytest.fixture
def forked_scripts(monkeypatch):
    """Forks each `python script.py` that the test starts, which saves the script its imports.

    The process that the test holds is then a stand-in, with the script's output and exit code. It
    passes on signals except SIGSTOP, but has neither the script's pid nor its children.
    """
    monkeypatch.setenv("FORK_SCRIPTS", "1")


@pytest.fixture(scope="session")
def cluster(pytestconfig):
    """A private Ray with 8 logical CPUs, to which this process is connected."""
    import ray

    from raytrainer.runtime.ray.connection import RayConnection

    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            if address := pytestconfig.stash.get(_FORK_SERVER, None):
                patch.setenv("FORK_SERVER", address)  # The first test may have `cold_start`.
                # The tests' server has more imported than the product's, such as Ray Data.
                patch.setattr("raytrainer.runtime.ray.connection._fork_servers", lambda _: {})
            stack.enter_context(RayConnection(8)).connect()
        yield SimpleNamespace(address=ray.get_runtime_context().gcs_address)


@pytest.fixture(scope="session")
def keeper(cluster):
    """The `WorkerCache` of a `keep_workers` block. Only tests with `pool` are inside the block."""
    import raytrainer as rt
    from raytrainer.runtime.ray import worker_reuse

    with rt.keep_workers():
        cache, worker_reuse.current = worker_reuse.current, None
        yield cache


@pytest.fixture
def warm_workers(keeper):
    """A pool of four started workers, which holds half of the cluster's CPUs."""
    import helpers

    return helpers.kept_pool(keeper, 4, "cpu")


@pytest.fixture
def pool(warm_workers, keeper):
    """The warm workers, on which every call in the test then runs."""
    from raytrainer.runtime.ray import worker_reuse

    worker_reuse.current = keeper
    yield warm_workers
    worker_reuse.current = None


@pytest.fixture
def trainer(request, tmp_path):
    """Builds a quiet trainer that stores its runs in `tmp_path / "runs"`."""
    import raytrainer as rt

    def build(**settings):
        quiet = {"workers": 0, "device": "cpu", "loggers": [], "progress": "none"}
        if settings.get("workers"):
            request.getfixturevalue("pool")
            quiet["threads"] = 1
        return rt.Trainer(**{"storage_path": tmp_path / "runs", **quiet, **settings})

    return build


@pytest.fixture
def on_workers(trainer):
    """Return a function that evaluates `function()` on each worker, in a new call."""

    import helpers
    import torch

    import raytrainer as rt

    def on_workers(function, workers=2, **settings):
        def step(model, batch):
            return rt.Output(torch.zeros(()), preds=torch.tensor([function()]))

        learner, data = helpers.learner(step=step), helpers.loader(2, 2)
        return trainer(workers=workers, **settings).predict(learner, data).tolist()

    return on_workers


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    """Return a function that writes the user module `mine` and imports it."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(text):
        (tmp_path / "mine.py").write_text(text)
        sys.modules.pop("mine", None)
        importlib.invalidate_caches()
        return importlib.import_module("mine")

    yield write
    del sys.modules["mine"]


@pytest.fixture
def ray_data_in_this_process(cluster, monkeypatch):
    """Restore the globals of Ray Data, which executing a dataset in the test's process changes."""
    import ray.data

    monkeypatch.setattr(ray.remote_function, "_task_launch_hook", None)
    context = ray.data.DataContext.get_current()
    yield
    ray.data.DataContext._set_current(context)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """A SeaweedFS server on loopback, shared by the session."""
    import servers

    if not shutil.which("weed"):
        pytest.skip("The S3 tests need SeaweedFS's `weed` on the PATH")
    server = servers.seaweed(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:  # The server takes its account from these.
        patch.setenv("AWS_ACCESS_KEY_ID", "tester")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "s3-password")
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture
def s3(s3_server):
    """The URI of a fresh folder on a real S3 server. It holds a password, and ends in a query."""
    import helpers
    from pyarrow.fs import S3FileSystem

    host = s3_server.uri.removeprefix("http://")
    options = {"scheme": "http", "endpoint_override": host, "region": "us-east-1"}
    login = {"access_key": "tester", "secret_key": "s3-password"}
    fs = S3FileSystem(**options, **login, allow_bucket_creation=True)
    folder = f"bucket/{uuid.uuid4().hex}"

    def can_write():
        try:
            fs.create_dir(folder)
            fs.open_output_stream(f"{folder}.probe").close()
        except OSError:  # The server answers before it can store anything.
            return False
        return True

    helpers.wait_until(can_write)
    return f"s3://tester:s3-password@{folder}?" + "&".join(f"{k}={v}" for k, v in options.items())


@pytest.fixture(scope="session")
def _mlflow_server(tmp_path_factory):
    import servers

    server = servers.mlflow(tmp_path_factory.mktemp("mlflow"))
    yield server
    server.stop()


@pytest.fixture
def mlflow_server(_mlflow_server):
    """The session's MLflow server on loopback, restarted if an earlier test has stopped it."""
    _mlflow_server.start()
    return _mlflow_server
