"""Importing the libraries takes longer than many notebooks do.

So on Linux each kernel is forked from a process that has imported them, and has done nothing else.
"""

import multiprocessing
import os
import signal
import sys
from importlib import import_module
from threading import current_thread, main_thread
from typing import Any
from unittest.mock import patch

from unireid.utils.memory import KEEP_MEMORY

PROCESSES: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
PROCESSES.set_forkserver_preload(["unireid.batch.preloaded"])


def start_importing() -> None:
    """Has that process do its imports while this one does its own."""
    if sys.platform == "linux" and "LOCAL_RANK" not in os.environ and current_thread() is main_thread():
        usual = signal.signal(signal.SIGINT, signal.SIG_IGN)  # It inherits that. Ctrl-C is for us to handle.
        # An older ipykernel's debugger would warn of Python's own frozen modules.
        with patch.dict(os.environ, KEEP_MEMORY, PYDEVD_DISABLE_FILE_VALIDATION="1"):
            import_module("multiprocessing.forkserver").ensure_running()
        signal.signal(signal.SIGINT, usual)
