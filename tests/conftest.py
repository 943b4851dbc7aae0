"""One Ray, one set of warm workers and one of each server, shared by all tests."""

import os
import shutil
import signal
import tempfile
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest


def pytest_configure(config):
    """Nothing of the developer's own Ray, MLflow or cloud account may be found or touched."""
    home = tempfile.mkdtemp(prefix="rt-")  # Short, since Ray's sockets lie under it.
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    # With this file Ray does not ask cloud metadata addresses where it runs.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    for name in list(os.environ):
        if name.startswith(("RAY_", "MLFLOW_", "AWS_", "RAYTRAINER_")):
            del os.environ[name]
    # Under nohup or `&` these are ignored, which children inherit. A handler they do not.
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    tests = Path(__file__).parent
    simulator = [tests / "fakecuda"] if "FAKECUDA" in os.environ else []
    os.environ.update(
        HOME=home,
        RAY_TMPDIR=home,
        PYTHONPATH=os.pathsep.join(map(str, [tests.parent, tests / "support", *simulator])),
        OMP_NUM_THREADS="1",
        RAY_DATA_PARQUET_FOOTER_NUM_ACTORS="1",  # Else each read starts eight processes.
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Despite its name: listen on loopback only.
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        HF_HUB_OFFLINE="1",
        AWS_EC2_METADATA_DISABLED="true",
    )


@pytest.fixture(scope="session")
def cluster():
    """A private Ray with 8 logical CPUs, to which this process is connected."""
    import ray

    from raytrainer.runtime.ray.connection import RayConnection

    with RayConnection(8) as runtime:
        runtime.connect()
        yield SimpleNamespace(address=ray.get_runtime_context().gcs_address)


@pytest.fixture(scope="session")
def keeper(cluster):
    """Of a `keep_workers` block around all tests. Only those that ask for the `pool` see it."""
    import raytrainer as rt
    from raytrainer.runtime.ray import worker_reuse

    with rt.keep_workers():
        kept, worker_reuse.current = worker_reuse.current, None
        yield kept


@pytest.fixture
def warm_workers(keeper):
    """Four, so that no test waits for more to start. They hold half of the cluster."""
    import helpers

    return helpers.kept_pool(keeper, 4, "cpu")


@pytest.fixture
def pool(warm_workers, keeper):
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


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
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

    def made():
        try:
            fs.create_dir(folder)
            fs.open_output_stream(f"{folder}.probe").close()
        except OSError:  # It answers before it can store.
            return False
        return True

    helpers.wait_until(made)
    return f"s3://tester:s3-password@{folder}?" + "&".join(f"{k}={v}" for k, v in options.items())


@pytest.fixture(scope="session")
def _mlflow_server(tmp_path_factory):
    import servers

    server = servers.mlflow(tmp_path_factory.mktemp("mlflow"))
    yield server
    server.stop()


@pytest.fixture
def mlflow_server(_mlflow_server):
    _mlflow_server.start()
    return _mlflow_server
