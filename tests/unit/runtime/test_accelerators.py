"""Checks the GPU code that can run without a GPU. tests/system/gpu covers the rest."""

from unittest import mock

import helpers
import pytest
import torch

from raytrainer.runtime.ray.resources import choose_spec
from raytrainer.utils import device as devices
from raytrainer.utils.device import device_for_gpu_id


@pytest.mark.parametrize(
    ("hip", "variable", "index"), [(None, "CUDA", 1), (None, "HIP", 6), ("7", "HIP", 1)]
)
def test_rays_gpu_id_maps_to_its_index_among_the_visible_devices(monkeypatch, hip, variable, index):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv(f"{variable}_VISIBLE_DEVICES", "4, 6")
    monkeypatch.setattr(torch.version, "hip", hip)
    assert device_for_gpu_id("6") == torch.device("cuda", index)


def test_only_a_private_ray_lets_workers_share_a_gpu():
    nodes = [{"CPU": 8, "GPU": 2}]
    assert [choose_spec(4, "auto", nodes, is_private).gpu for is_private in (True, False)] == [
        0.5,
        1,
    ]


@pytest.mark.parametrize(
    ("error", "is_fault"),
    [
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"), True),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), False),
        (torch.AcceleratorError("CUDA error: out of memory"), False),
        (RuntimeError("shapes cannot be multiplied"), False),
    ],
)
def test_device_faults_are_told_from_errors_of_the_code(monkeypatch, error, is_fault):
    accelerator = devices.CudaAccelerator(torch.device("cuda", 0))
    monkeypatch.setattr(accelerator, "fatal_error", lambda: None)
    assert accelerator.is_device_fault(error) == is_fault


@pytest.fixture
def cpu_as_device():
    """Treats the CPU as a device, and afterwards forgets the cached `Accelerator` that does so."""
    with mock.patch.object(devices, "CpuAccelerator", devices.Accelerator):
        devices.accelerator_for.cache_clear()
        yield
    devices.accelerator_for.cache_clear()


@pytest.mark.parametrize("workers", [0, 2])
def test_code_path_for_accelerators_matches_a_plain_loop(trainer, cpu_as_device, workers):
    """The CPU stands in for a device, so batches are copied and results read as on a GPU."""
    assert not devices.accelerator_for(torch.device("cpu")).on_host
    learner = helpers.learner(micro_batch_size=3)
    result = trainer(workers=workers, epochs=2).fit(learner, helpers.loader(), helpers.loader())
    helpers.assert_close(result.model, helpers.plain_loop(helpers.loader(), epochs=2))
