"""How fast this machine is at a profile's own work, known before any run has finished."""

import time
from functools import cache

import torch

from unireid.hardware import Precision, autocast
from unireid.models.specs import ImageSpec
from unireid.models.towers import ImageTower

BATCH, LONG_ENOUGH = 64, 0.2  # pictures, seconds


@cache
def yardstick(spec: ImageSpec, precision: Precision, device: torch.device) -> float:
    """Seconds for the image tower to go forward and back over 64 pictures. A slow one is timed on fewer."""

    def seconds(count: int) -> float:
        pixels = torch.rand(count, *spec.size, 3, device=device).permute(0, 3, 1, 2)
        began = time.perf_counter()
        with autocast(device, precision):
            tower(pixels).pooled.sum().backward()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - began

    with torch.random.fork_rng(devices=[]):
        tower = ImageTower(spec.but(pretrained=False)).to(device)
        for count in (BATCH // 16, BATCH // 4, BATCH):
            if (best := min(seconds(count) for _ in range(3))) > LONG_ENOUGH:
                break
    return best * BATCH / count
