"""The files for `ray up`, as Ray's launcher reads them. Nothing is launched or looked up."""

import json
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

import raytrainer as rt
from raytrainer.runtime.ray import resources

CHECKOUT = Path(__file__).parents[3]
FILES = ["cluster.yaml", "examples/aws.yaml"]


def read_config(name):
    return yaml.safe_load((CHECKOUT / name).read_text())


def growth(name, alive):
    """Return how the cluster can grow, by the file as `ray up` leaves it on the head."""
    return resources.addable_nodes(alive, [], json.dumps(prepare_config(read_config(name))))


@pytest.mark.parametrize("name", FILES)
def test_ray_schema_accepts_the_file_and_rejects_a_misspelt_key(name):
    config = prepare_config(read_config(name))
    validate_config(config)

    with pytest.raises(Exception, match="'file_mount' was unexpected"):
        validate_config({**config, "file_mount": {}})


@pytest.mark.parametrize("name", FILES)
def test_authentication_stays_on_and_the_dashboard_on_loopback(name):
    # With Ray's defaults, which would open the dashboard.
    config = prepare_config(read_config(name))
    commands = " ".join(config["head_start_ray_commands"] + config["worker_start_ray_commands"])

    assert config["auth_mode"] == "token"
    assert "RAY_AUTH_MODE" not in commands
    assert "--dashboard-host" not in commands


@pytest.mark.parametrize("name", FILES)
def test_mounted_files_exist(name):
    mounts = read_config(name)["file_mounts"].values()

    assert {"./raytrainer", "./pyproject.toml"} <= set(mounts)
    assert all((CHECKOUT / source).exists() for source in mounts)


def test_aws_file_installs_as_the_file_tested_on_real_hosts():
    local, aws = map(read_config, FILES)

    assert aws["file_mounts"].items() > local["file_mounts"].items()
    for key in ("setup_commands", "cluster_synced_files", "worker_setup_commands"):
        assert aws[key] == local[key]
    without_boto = [line.removesuffix(" boto3") for line in aws["head_setup_commands"]]
    assert without_boto == local["head_setup_commands"]


def test_on_aws_gpu_nodes_are_spot_and_the_head_is_not():
    node_types = read_config("examples/aws.yaml")["available_node_types"]

    assert "InstanceMarketOptions" not in node_types["head"]["node_config"]
    assert node_types["gpu"]["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
    assert node_types["gpu"]["min_workers"] == 0
    assert all(
        "IamInstanceProfile" in node_type["node_config"] for node_type in node_types.values()
    )


def test_lone_aws_head_plans_for_the_gpus_that_it_can_start():
    head, addable = [{"memory": 1e9}], growth("examples/aws.yaml", alive=1)

    assert resources.plan_resources(4, "auto", head, addable, is_private=False).resources == {
        "CPU": 1,
        "GPU": 1,
    }
    assert (
        str(resources.plan_resources(None, "auto", head, addable, is_private=False))
        == "1 worker with 1 CPU, 1 GPU each"
    )
    with pytest.raises(rt.ConfigError, match=r"5 workers .* 16 CPU and 4 GPU in all, which hold 4"):
        resources.plan_resources(5, "auto", head, addable, is_private=False)


def test_on_premise_machines_are_awaited_until_all_have_joined():
    assert growth("cluster.yaml", alive=1) is None
    assert growth("cluster.yaml", alive=2) == []
