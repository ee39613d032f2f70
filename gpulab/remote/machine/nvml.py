"""Readings from the driver's management library, which cost far less than running nvidia-smi."""

from __future__ import annotations

import ctypes
from typing import Any

GPU_TEMPERATURE, SM_CLOCK = 0, 1
THROTTLE_REASONS = {
    0x02: "applications_clocks_setting",
    0x04: "sw_power_cap",
    0x08: "hw_slowdown",
    0x10: "sync_boost",
    0x20: "sw_thermal_slowdown",
    0x40: "hw_thermal_slowdown",
    0x80: "hw_power_brake_slowdown",
}


def load() -> Any:
    """Load and start the library. Return None without a working driver."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    return None if library.nvmlInit_v2() else library


def cuda_version(library: Any) -> str | None:
    version = _call(library, "nvmlSystemGetCudaDriverVersion", ctypes.c_int)
    return f"{version // 1000}.{version % 1000 // 10}" if version else None


class Device:
    """A GPU or a MIG slice. A slice has its own memory, and its GPU's clocks and power."""

    def __init__(self, library: Any, uuid: str) -> None:
        self._library, self._uuid = library, uuid
        own = _call(library, "nvmlDeviceGetHandleByUUID", ctypes.c_void_p, uuid.encode())
        self._own = ctypes.c_void_p(own)
        parent = "nvmlDeviceGetDeviceHandleFromMigDeviceHandle"
        self._gpu = ctypes.c_void_p(_call(library, parent, ctypes.c_void_p, self._own) or own)

    def read(self) -> dict[str, object]:
        memory = self._get("MemoryInfo", ctypes.c_ulonglong * 3, of=self._own)
        total, _, used = memory or (None, None, None)
        utilization, _ = self._get("UtilizationRates", ctypes.c_uint * 2) or (None, None)
        reasons = self._get("CurrentClocksThrottleReasons", ctypes.c_ulonglong) or 0
        return {
            "uuid": self._uuid,
            "utilization_percent": utilization,
            "memory_used_bytes": used,
            "memory_total_bytes": total,
            "power_watts": self._watts("PowerUsage"),
            "power_limit_watts": self._watts("EnforcedPowerLimit"),
            "default_power_limit_watts": self._watts("PowerManagementDefaultLimit"),
            "temperature_celsius": self._get("Temperature", ctypes.c_uint, GPU_TEMPERATURE),
            "sm_clock_mhz": self._get("ClockInfo", ctypes.c_uint, SM_CLOCK),
            "sm_clock_max_mhz": self._get("MaxClockInfo", ctypes.c_uint, SM_CLOCK),
            "throttled_by": ",".join(n for bit, n in THROTTLE_REASONS.items() if reasons & bit),
        }

    def _watts(self, what: str) -> float | None:
        milliwatts = self._get(what)
        return None if milliwatts is None else float(milliwatts / 1000)

    def _get(self, what: str, kind: Any = ctypes.c_uint, *arguments: int, of: Any = None) -> Any:
        return _call(self._library, f"nvmlDeviceGet{what}", kind, of or self._gpu, *arguments)


def _call(library: Any, function: str, kind: Any, *arguments: Any) -> Any:
    """Call a function that writes its result. Return None if this driver or GPU gives none."""
    answer = kind()
    if not hasattr(library, function) or library[function](*arguments, ctypes.byref(answer)):
        return None
    return list(answer) if isinstance(answer, ctypes.Array) else answer.value
