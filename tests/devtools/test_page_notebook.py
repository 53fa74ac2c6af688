"""The inspector in a cell of a real Jupyter Notebook server, in headless Chromium."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress

import nbformat
import pytest
from support.inspector import read_source_dialog, search_for

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 180
CELL_SOURCE = """
from langchain.agents import create_agent
from langchain_continuity import Inspector, context_stack
from langchain_continuity.testing import ScriptedChatModel

inspector = Inspector()
stack = context_stack(8_000, on_report=inspector, record_requests=True)
agent = create_agent(ScriptedChatModel(), middleware=stack)
for question in ("Where is order 72?", "Is </iframe><b>order 73</b> late?"):
    agent.invoke({"messages": [question]})
inspector
"""


def wait_for_server_url(server, runtime_directory):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        for path in runtime_directory.glob("jpserver-*.json"):
            # The server creates this file, then writes it, and only then listens.
            with suppress(json.JSONDecodeError, ConnectionRefusedError):
                server_info = json.loads(path.read_text())
                socket.create_connection(("127.0.0.1", server_info["port"])).close()
                return server_info["url"]
        time.sleep(0.2)
    raise TimeoutError(f"The notebook server did not start; its exit status is {server.poll()}.")


@pytest.fixture
def notebook_url(tmp_path):
    """Start a server on a free loopback port, and yield the URL of a notebook of `CELL_SOURCE`."""
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(CELL_SOURCE.strip())],
        metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}},
    )
    nbformat.write(notebook, tmp_path / "run.ipynb")
    token = secrets.token_hex()
    directories = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(tmp_path / name) for name in directories}
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    options += ["--LabApp.extension_manager=readonly", "--expose-app-in-browser"]
    with subprocess.Popen(
        [sys.executable, "-m", "notebook", *options],
        cwd=tmp_path,
        env=environment | {"JUPYTER_TOKEN": token},
    ) as server:
        try:
            server_url = wait_for_server_url(server, tmp_path / "JUPYTER_RUNTIME_DIR")
            yield f"{server_url}notebooks/run.ipynb?token={token}"
        finally:
            server.terminate()


def test_page_works_in_notebook_cell(browser, notebook_url):
    page = browser.new_page()
    page.set_default_timeout(1_000 * TIMEOUT_SECONDS)
    page.goto(notebook_url)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    )
    page.click(".jp-CodeCell .cm-content")
    page.keyboard.press("Control+Enter")
    frame = page.wait_for_selector(".jp-OutputArea iframe").content_frame()
    notebook_address = page.url
    frame.locator("#thread-table .ref").last.click()
    search_for(frame, "order 73")
    assert "could see it on 1 call" in frame.inner_text("#results")
    original, _ = read_source_dialog(frame, frame.locator("#results .where .ref"))
    assert original.endswith("Is </iframe><b>order 73</b> late?")
    assert frame.evaluate("origin") == "null"
    assert page.url == notebook_address
    page.close()
