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


class Kernel(AsyncKernelManager):
    """This very interpreter, whichever kernels are registered."""

    def __init__(self) -> None:
        super().__init__(transport_encryption="auto" if zmq.has("curve") else "disabled")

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

    def forget(self) -> None:
        """The next notebook starts with no variables, in the study's working folder."""
        code = f"import os; os.chdir({str(Path.cwd())!r}); get_ipython().reset(); __import__('gc').collect()"
        client = self.blocking_client()
        client.start_channels()
        client.wait_for_ready()
        client.execute(code, silent=True, reply=True)
        client.stop_channels()

    def close(self) -> None:
        if self.has_kernel:
            run_sync(self.shutdown_kernel)(now=True)
