"""Measures a worker's use of time, CPU, memory and GPU."""

from __future__ import annotations

import contextlib
import socket
import time
from typing import Any

import psutil

from raytrainer.tracking.events import WorkerReport
from raytrainer.tracking.run_status import ACTIVITIES
from raytrainer.tracking.timers import ActivityTimer

_REPORT_SECONDS = 2.0


class SystemStatsReporter:
    """Reports a worker's CPU, memory and GPU use, and its time loading, computing and waiting."""

    def __init__(self, timer: ActivityTimer, device: str, gpu_uuid: str | None) -> None:
        self._timer, self._device = timer, device
        self._process = psutil.Process()
        self._process.cpu_percent()
        self._reported_seconds = dict(timer.seconds)
        self._next_report = time.monotonic() + _REPORT_SECONDS / 4
        self._gpu = _open_gpu(gpu_uuid) if gpu_uuid else None

    def report(self, rank: int, *, now: bool = False) -> WorkerReport | None:
        """Return this worker's resource use and timings, or None if the last report is too recent.

        Reports are at least two seconds apart, unless `now` is set.
        """
        if time.monotonic() < self._next_report and not now:
            return None
        self._next_report = time.monotonic() + _REPORT_SECONDS
        previous, self._reported_seconds = self._reported_seconds, dict(self._timer.seconds)
        return WorkerReport(
            rank=rank,
            host=socket.gethostname(),
            device=self._device,
            seconds={
                activity: self._reported_seconds[activity] - previous[activity]
                for activity in ACTIVITIES
            },
            readings=self._read_sensors(),
        )

    def _read_sensors(self) -> dict[str, float]:
        """Read the process's CPU and memory use, and the temperature and GPU where available."""
        readings = {
            "cpu_percent": self._process.cpu_percent(),
            "memory_mb": self._process.memory_info().rss / 1e6,
        }
        with contextlib.suppress(AttributeError, OSError, ValueError):  # Often there is no sensor.
            sensors = psutil.sensors_temperatures().values()
            readings["temperature_c"] = max(s.current for group in sensors for s in group)
        if self._gpu is not None:
            readings |= _read_gpu(self._gpu)
        return readings


def _open_gpu(uuid: str) -> Any:
    """Return NVML's handle for the GPU with this UUID, or `None` if NVML is unavailable."""
    # The look-up is by UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES.
    with contextlib.suppress(Exception):  # No NVML, or no right to use it.
        import pynvml

        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(uuid if uuid.startswith("GPU") else f"GPU-{uuid}")
    return None


def _read_gpu(gpu: Any) -> dict[str, float]:
    """Read a GPU's utilization, memory, power and temperature, skipping unsupported ones."""
    import pynvml as nv

    sources = {
        "gpu_percent": lambda: nv.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "gpu_memory_mb": lambda: nv.nvmlDeviceGetMemoryInfo(gpu).used / 1e6,
        "gpu_power_w": lambda: nv.nvmlDeviceGetPowerUsage(gpu) / 1e3,
        "gpu_temperature_c": lambda: nv.nvmlDeviceGetTemperature(gpu, nv.NVML_TEMPERATURE_GPU),
    }
    readings = {}
    for name, read in sources.items():
        with contextlib.suppress(nv.NVMLError):
            readings[name] = float(read())  # type: ignore[no-untyped-call]
    return readings
