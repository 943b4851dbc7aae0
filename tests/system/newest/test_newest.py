"""Trains on Ray with the newest torch that pyproject.toml allows. The oracle is a plain loop."""

import pytest
import torch
from cases import versions
from packaging.version import Version


def test_no_later_minor_release_of_torch_is_declared():
    installed = Version(torch.__version__)
    assert versions.bound("torch", "<") == Version(f"{installed.major}.{installed.minor + 1}")


def test_real_nccl_has_the_methods_that_we_call():
    versions.assert_nccl_has_what_the_simulator_has()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_training_and_a_resume_match_a_plain_loop(trainer, strategy):
    versions.assert_resume_matches_a_plain_loop(trainer, strategy)
