"""One kernel for all of a study's notebooks, since importing and compiling take longer than many of them."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat
import papermill
import zmq
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient.exceptions import DeadKernelError

from unireid.study.workspace import StudyFolder
from unireid.utils.errors import NO_MEMORY, lacks_memory

TIMEOUT = 60  # seconds


class Kernel:
    """After a failure, the next notebook gets a new one."""

    def __init__(self) -> None:
        self.manager = _Manager()

    def execute(self, notebook: Path, folder: StudyFolder, parameters: dict[str, Any]) -> str | None:
        """Leaves the executed notebook in `folder`, and returns what went wrong, if anything."""
        with tempfile.TemporaryDirectory() as scratch:  # papermill reads braces in a path as a template.
            source, executed = (
                shutil.copyfile(notebook, Path(scratch, "in.ipynb")),
                Path(scratch, "out.ipynb"),
            )
            try:
                failure = self._failure(source, executed, parameters)
            finally:
                if executed.exists():
                    with folder.writing(notebook.name) as draft:
                        shutil.copyfile(executed, draft)
        if failure or not self.manager.forget():
            self.close()
        return failure and f"{notebook.name} {failure}"

    def close(self) -> None:
        self.manager.disconnect()
        if self.manager.has_kernel:
            run_sync(self.manager.shutdown_kernel)(now=True)
        self.manager = _Manager()

    def _failure(self, source: Path, executed: Path, parameters: dict[str, Any]) -> str | None:
        # `coalesce_streams` keeps only the last state of each progress bar.
        shown = {"progress_bar": False, "stderr_file": sys.stderr, "coalesce_streams": True}
        try:
            papermill.execute_notebook(source, executed, parameters, km=self.manager, **shown)
        except papermill.PapermillExecutionError as error:
            first_line, cause = error.source.strip().splitlines()[0], f"{error.ename}: {error.evalue}"
            cause = NO_MEMORY if lacks_memory(RuntimeError(cause)) else cause
            return f"failed in cell [{error.exec_count}], `{first_line}`: {cause}"
        except nbformat.reader.NotJSONError:
            return "is no notebook. Delete it, and `unireid notebooks` copies it afresh."
        except DeadKernelError:
            return "failed: its kernel died, perhaps for lack of memory. Its executed copy shows where."
        return None


class _Manager(AsyncKernelManager):
    """Starts this very interpreter, whichever kernels are registered."""

    def __init__(self) -> None:
        super().__init__(transport_encryption="auto" if zmq.has("curve") else "disabled")
        self._clients: list[Any] = []

    @property
    def kernel_spec(self) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=command, language="python", metadata={"supported_encryption": "curve"})

    def client(self, **options: Any) -> Any:
        """nbclient leaves open the channels to a kernel that it does not own."""
        self._clients.append(super().client(**options))
        return self._clients[-1]

    def forget(self) -> bool:
        """Clears the variables, and goes back to the study's working folder. Returns whether that worked."""
        self.disconnect()
        code = f"import os; os.chdir({str(Path.cwd())!a}); get_ipython().reset(); __import__('gc').collect()"
        self._clients.append(client := self.blocking_client())
        client.start_channels()
        try:
            client.wait_for_ready(TIMEOUT)
            return client.execute(code, silent=True, reply=True, timeout=TIMEOUT)["content"]["status"] == "ok"
        except (RuntimeError, TimeoutError):
            return False

    def disconnect(self) -> None:
        while self._clients:
            self._clients.pop().stop_channels()
