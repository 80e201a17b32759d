"""papermill executes each notebook in a kernel of its own."""

import multiprocessing
import os
import shutil
import sys
import threading
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import matplotlib
import nbformat
import papermill
import torch
from ipykernel.kernelapp import launch_new_instance
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_client.provisioning import LocalProvisioner
from nbclient.exceptions import DeadKernelError
from threadpoolctl import threadpool_limits

from unireid.batch.forks import PROCESSES
from unireid.study.parameters import NOTEBOOK_FILE, Parameters
from unireid.utils.devices import temporarily
from unireid.utils.errors import NO_MEMORY, UserError, lacks_memory

_STARTING = threading.Lock()


def execute(
    notebook: Path, copy: Path, parameters: Parameters, variables: dict[str, str], **options: Any
) -> None:
    """Leaves it at `copy`, as far as it got. That must be a short and plain path in a private folder.

    The kernel gets these environment variables, and papermill the options. A failure is a `UserError`.
    """
    shutil.copyfile(notebook, copy)

    class Manager(_Manager):
        kernel_spec = KernelSpec(argv=["{connection_file}"], env=variables | {NOTEBOOK_FILE: notebook.name})
        sockets = str(copy.with_name("socket"))

    try:
        papermill.execute_notebook(
            copy,
            copy,
            parameters.for_papermill(),
            kernel_manager_class=Manager,
            shutdown_kernel="immediate",
            progress_bar=False,
            **options,
        )
    except papermill.PapermillExecutionError as error:
        cause = f"{error.ename}: {error.evalue}"
        if lacks_memory(RuntimeError(cause)):
            cause = NO_MEMORY
        cell = f"cell [{error.exec_count}], `{error.source.strip().splitlines()[0]}`"
        raise UserError(f"{notebook.name} failed in {cell}: {cause}") from None
    except nbformat.reader.NotJSONError:
        copy.unlink()
        raise UserError(
            f"{notebook.name} is no notebook. `unireid notebooks` copies a missing one afresh."
        ) from None
    except DeadKernelError:
        raise UserError(f"{notebook.name} failed: its kernel died, perhaps for lack of memory.") from None


class _Manager(AsyncKernelManager):
    """Starts this very interpreter, whichever kernels are registered."""

    sockets: str

    def __init__(self, **_: Any) -> None:
        # Sockets in a private folder keep the traffic from other users. Windows has only local ports.
        super().__init__(**({} if os.name == "nt" else {"transport": "ipc", "ip": self.sockets}))
        self.provisioner = _Provisioner(kernel_spec=self.kernel_spec, parent=self)


class _Provisioner(LocalProvisioner):
    async def launch_kernel(self, cmd: list[str], **options: Any) -> Any:
        self.process = _Process(target=_serve, args=(cmd[0], options["env"]))
        # A new process imports the main module again, which may be a script with no guard.
        main = sys.modules["__main__"]
        with _STARTING, temporarily([(main, "__spec__", ModuleSpec("__main__", None))]):
            self.process.start()
        return self.connection_info


class _Process(PROCESSES.Process):
    """With the part of `Popen` that Jupyter uses."""

    stdin = stdout = stderr = None
    wait = PROCESSES.Process.join

    def poll(self) -> int | None:
        return self.exitcode

    def send_signal(self, number: int) -> None:
        if self.is_alive():
            os.kill(self.pid, number)


def _serve(connection_file: str, environment: dict[str, str]) -> None:
    def end_with_study() -> None:
        PROCESSES.parent_process().join()
        os._exit(1)

    threading.Thread(target=end_with_study, daemon=True).start()
    multiprocessing.set_start_method(None, force=True)
    os.environ.clear()
    os.environ.update(environment)
    threads = int(environment.get("OMP_NUM_THREADS", torch.get_num_threads()))
    torch.set_num_threads(threads)
    threadpool_limits(threads)
    matplotlib.rcParams["backend"] = "module://matplotlib_inline.backend_inline"  # as in any kernel
    launch_new_instance(["-f", connection_file], parent_handle=os.getppid())
