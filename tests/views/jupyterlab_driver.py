"""Real JupyterLab in headless Chromium, both on this machine alone."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import nbformat
import psutil
from playwright.sync_api import sync_playwright

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
# In ms. UMAP compiles itself on its first use, which takes minutes on a slow machine.
PATIENCE = 1000 * int(os.environ.get("BROWSER_SECONDS", 600))
FLAGS = [
    "--use-angle=swiftshader",  # WebGL without a GPU
    "--enable-unsafe-swiftshader",
    "--disable-gpu-compositing",  # The rest of the page is far quicker without the emulated GPU.
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--expose-app-in-browser",
    "--LabApp.news_url=",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false"},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@contextmanager
def serving(root, home):
    """One server and one browser. Yields a function that opens a notebook, with a kernel of its own."""
    with _server(root, home) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)

        @contextmanager
        def opened(notebook, name):
            nbformat.write(notebook, root / f"{name}.ipynb")
            with browser.new_page(viewport={"width": 1400, "height": 1100}) as page:
                page.set_default_timeout(PATIENCE)
                page.goto(address.format(name))
                wait_for_kernel(page)
                yield page

        yield opened


def wait_for_kernel(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    )


def command(page, name):
    page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)


def evaluate(page, expression):
    """Its value in the notebook's kernel, as text."""
    script = """async value => {
        const kernel = window.jupyterapp.shell.currentWidget.sessionContext.session.kernel;
        const reply = await kernel.requestExecute({code: "", user_expressions: {value}}).done;
        return reply.content.user_expressions.value.data["text/plain"];
    }"""
    return page.evaluate(script, expression)


@contextmanager
def _server(root, home):
    for name, content in SETTINGS.items():
        file = home / f"lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(content))
    token, deadline = secrets.token_hex(), time.monotonic() + 180
    folders = dict.fromkeys(["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"], str(home))
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={root}", *OPTIONS],
        env={**os.environ, **folders, "JUPYTER_TOKEN": token},
    )
    try:
        while not (home / f"jpserver-{server.pid}-open.html").exists():  # written after the file below
            assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start."
            time.sleep(0.2)
        address = json.loads((home / f"jpserver-{server.pid}.json").read_text())["url"]
        # In a shared workspace, the last notebook would open again.
        yield f"{address}doc/workspaces/{{0}}/tree/{{0}}.ipynb?token={token}"
    finally:
        for process in [*psutil.Process(server.pid).children(recursive=True), server]:
            with suppress(psutil.NoSuchProcess):
                process.kill()  # Asked politely, the server may wait for ever on a kernel that is starting.
        server.wait()
