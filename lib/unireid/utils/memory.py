"""glibc returns each step's tensors to the system and asks for them again, which slows a CPU run."""

import ctypes
import platform

# The environment in which a new process keeps that memory.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
MALLOPT_CODES = {"MALLOC_MMAP_THRESHOLD_": -3, "MALLOC_TRIM_THRESHOLD_": -1}


def keep_memory() -> None:
    """Does for this process what `KEEP_MEMORY` does for a new one."""
    if platform.libc_ver()[0] == "glibc":
        for name, code in MALLOPT_CODES.items():
            ctypes.CDLL(None).mallopt(code, int(KEEP_MEMORY[name]))
