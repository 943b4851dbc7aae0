"""A worker's reports of its time, and of how its machine is doing."""

from __future__ import annotations

import contextlib
import socket
import time
from typing import Any

import psutil

from raytrainer.tracking.events import WorkerReport
from raytrainer.tracking.run_status import PHASES
from raytrainer.tracking.timers import ActivityTimer

_REPORT_SECONDS = 2.0


class SystemStatsReporter:
    def __init__(self, activity: ActivityTimer, device: str, gpu_uuid: str | None) -> None:
        self._activity, self._device = activity, device
        self._process = psutil.Process()
        self._process.cpu_percent()
        self._reported = dict(activity.seconds)
        self._due = time.monotonic() + _REPORT_SECONDS / 4
        self._gpu = _open_gpu(gpu_uuid) if gpu_uuid else None

    def report(self, rank: int, *, now: bool = False) -> WorkerReport | None:
        if time.monotonic() < self._due and not now:
            return None
        self._due = time.monotonic() + _REPORT_SECONDS
        before, self._reported = self._reported, dict(self._activity.seconds)
        return WorkerReport(
            rank=rank,
            host=socket.gethostname(),
            device=self._device,
            seconds={phase: self._reported[phase] - before[phase] for phase in PHASES},
            readings=self._readings(),
        )

    def _readings(self) -> dict[str, float]:
        readings = {
            "cpu_percent": self._process.cpu_percent(),
            "memory_mb": self._process.memory_info().rss / 1e6,
        }
        with contextlib.suppress(AttributeError, OSError, ValueError):  # Often there is no sensor.
            sensors = psutil.sensors_temperatures().values()
            readings["temperature_c"] = max(s.current for group in sensors for s in group)
        if self._gpu is not None:
            readings |= _gpu_readings(self._gpu)
        return readings


def _open_gpu(uuid: str) -> Any:
    # By UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES.
    with contextlib.suppress(Exception):  # No NVML, or no right to use it.
        import pynvml

        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(uuid if uuid.startswith("GPU") else f"GPU-{uuid}")
    return None


def _gpu_readings(gpu: Any) -> dict[str, float]:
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
