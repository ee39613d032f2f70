# no-anomaly-mode: autograd's anomaly detection stays off.
from typing import Any

import torch

from gpulab_hook.fixes.base import note


def leave_detection_off(is_wanted: bool, *_: Any, **_options: Any) -> None:
    if is_wanted:
        note("no-anomaly-mode")


torch.set_anomaly_enabled = leave_detection_off
