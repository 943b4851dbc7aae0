"""Prints the device and the versions as a Markdown table, and fails if torch cannot use a GPU."""

import importlib.metadata
import os
import platform
import subprocess
import sys

import torch

PACKAGES = ["numpy", "pyarrow", "pytest", "triton", "transformers", "lightning"]
PACKAGES += ["ray", "mlflow", "plotext"]


def installed(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def output_of(*command):
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def facts():
    yield "Commit", output_of("git", "describe", "--always", "--dirty")
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "CPU cores", len(os.sched_getaffinity(0))
    yield "torch", torch.__version__
    yield from ((name, installed(name)) for name in PACKAGES)
    if not torch.cuda.is_available():
        sys.exit("\ntorch finds no GPU. To simulate one, put `tests/fakecuda/run 1` in front.")
    assert torch.ones(2, device="cuda").sum().item() == 2
    if "fakecuda" in sys.modules:
        yield "GPU", "simulated, and so is NCCL"
        return
    device = torch.cuda.get_device_properties(0)
    yield "GPU", f"real: {device.name}, {device.total_memory / 2**30:.0f} GiB"
    driver = output_of(
        "nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"
    )
    yield "Driver", driver
    yield "CUDA", torch.version.cuda
    yield "cuDNN", torch.backends.cudnn.version()
    yield "NCCL", ".".join(map(str, torch.cuda.nccl.version()))


if __name__ == "__main__":
    print("| | |\n|---|---|")
    for name, value in facts():
        print(f"| {name} | {value} |")
