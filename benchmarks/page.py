"""Measures the inspector's page for one long thread: its size, and the time to build and use it.

Python timings are CPU time. Browser timings are the CPU time of the page's main thread, in the
`chromium` on the PATH.
"""

import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from threads import generate_run

from langchain_continuity import Inspector
from langchain_continuity.devtools.agent_setup import AgentSetup
from langchain_continuity.devtools.comparison import compare_runs

BUDGET = 32_000
CALL_COUNTS = (100, 300, 1_000)
QUERY = "the payment"
CHROMIUM_ARGS = ["--disable-background-networking", "--disable-component-update"]
# The JavaScript of each timed action. The first one times the page load.
ACTION_SCRIPTS = {
    "open": "",
    "call": "navigate({call: viewState.call >> 1})",
    "search": f"navigate({{query: '{QUERY}'}})",
}


def measure_cpu_seconds(function, *args):
    start_time = time.process_time()
    function(*args)
    return time.process_time() - start_time


def time_browser_actions(browser, page_path):
    """Open `page_path` and return the formatted duration of each action in `ACTION_SCRIPTS`."""
    page = browser.new_page(offline=True)
    cdp_session = page.context.new_cdp_session(page)
    cdp_session.send("Performance.enable", {"timeDomain": "threadTicks"})
    page.goto(page_path.as_uri())
    timings = []
    previous_seconds = 0
    for action, script in ACTION_SCRIPTS.items():
        page.evaluate(f"() => {{ {script}; return new Promise(requestAnimationFrame) }}")
        metrics = cdp_session.send("Performance.getMetrics")["metrics"]
        seconds = next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")
        timings.append(f"{action} {seconds - previous_seconds:.2f} s")
        previous_seconds = seconds
    page.close()
    return timings


def build_inspector(call_count):
    """Return an inspector for a generated coding run with `call_count` model calls."""
    run = generate_run("coding", 800 * call_count)
    response_indexes = [index for index, message in enumerate(run.messages) if message.type == "ai"]
    run = run._replace(messages=run.messages[: response_indexes[call_count - 1] + 1], name="long")
    setup = AgentSetup()
    _, reports = compare_runs([run], setup.build_stack(BUDGET), BUDGET, setup, record=True)
    return Inspector(reports)


def main():
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as output_directory:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_ARGS
        )
        page_path = Path(output_directory, "page.html")
        for call_count in CALL_COUNTS:
            inspector = build_inspector(call_count)
            save_seconds = measure_cpu_seconds(inspector.save, page_path)
            search_seconds = measure_cpu_seconds(inspector.search, QUERY)
            char_count = sum(map(len, inspector.reports[-1].originals))
            print(
                f"{call_count:>5} calls, {char_count / 1e6:.1f} MB of text: "
                f"page {page_path.stat().st_size / 1e6:.1f} MB, "
                f"save {save_seconds:.2f} s, search {search_seconds:.2f} s; browser:",
                ", ".join(time_browser_actions(browser, page_path)),
            )


if __name__ == "__main__":
    main()
