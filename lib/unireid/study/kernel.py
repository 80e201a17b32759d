"""One kernel for all of a study's notebooks, since importing and compiling take longer than many of them."""

import sys
from pathlib import Path
from typing import Any

import nbformat
import papermill
import zmq
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient.exceptions import DeadKernelError

from unireid.errors import NO_MEMORY, lacks_memory

PATIENCE = 60  # seconds


class Kernel(AsyncKernelManager):
    """This very interpreter, whichever kernels are registered."""

    def __init__(self) -> None:
        super().__init__(transport_encryption="auto" if zmq.has("curve") else "disabled")
        self._clients: list[Any] = []

    @property
    def kernel_spec(self) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=command, language="python", metadata={"supported_encryption": "curve"})

    def execute(self, notebook: Path, executed: Path, given: dict[str, Any]) -> str | None:
        """Returns what went wrong, if anything. The kernel must then be closed, and not used again."""
        executed.parent.mkdir(parents=True, exist_ok=True)
        try:
            papermill.execute_notebook(
                notebook,
                executed,
                given,
                km=self,
                progress_bar=False,
                stderr_file=sys.stderr,
                coalesce_streams=True,  # keeps only the last state of each progress bar
            )
        except papermill.PapermillExecutionError as error:
            first_line = error.source.strip().splitlines()[0]
            cause = f"{error.ename}: {error.evalue}"
            cause = NO_MEMORY if lacks_memory(RuntimeError(cause)) else cause
            return f"{notebook.name} failed in cell [{error.exec_count}], `{first_line}`: {cause}"
        except nbformat.reader.NotJSONError:
            return f"{notebook} is no notebook. Delete it, and `unireid notebooks` copies it afresh."
        except DeadKernelError:
            return f"{notebook.name} failed: its kernel died, perhaps for lack of memory. See {executed}."
        return None

    def client(self, **options: Any) -> Any:
        """nbclient leaves open the channels to a kernel that it does not own."""
        self._clients.append(super().client(**options))
        return self._clients[-1]

    def forget(self) -> bool:
        """Clears the variables, and goes back to the study's working folder. Returns whether that worked."""
        self._disconnect()
        code = f"import os; os.chdir({str(Path.cwd())!r}); get_ipython().reset(); __import__('gc').collect()"
        self._clients.append(client := self.blocking_client())
        client.start_channels()
        try:
            client.wait_for_ready(PATIENCE)
            return (
                client.execute(code, silent=True, reply=True, timeout=PATIENCE)["content"]["status"] == "ok"
            )
        except (RuntimeError, TimeoutError):
            return False

    def close(self) -> None:
        self._disconnect()
        if self.has_kernel:
            run_sync(self.shutdown_kernel)(now=True)

    def _disconnect(self) -> None:
        while self._clients:
            self._clients.pop().stop_channels()
