"""Saves the manual's screenshot of the inspector's demo page, using the `chromium` on the PATH."""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from langchain_continuity import Inspector
from langchain_continuity.devtools.demo import run_demo

CHROMIUM_ARGS = ["--disable-background-networking", "--disable-component-update"]
OUTPUT_PATH = Path(__file__).parent.parent / "docs/images/inspector.png"


def find_compacted_order(inspector):
    """Return the first order ID that the model saw and then lost, and the call that lost it."""
    for order_id in (f"A{number:03}" for number in range(500)):
        spans = inspector.search(order_id)
        if spans[0].seen and not spans[-1].seen:
            return order_id, spans[-1].first
    raise LookupError("No order of the demo was compacted out of its requests.")


def main():
    inspector = Inspector(run_demo(None))
    query, call_number = find_compacted_order(inspector)
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as directory:
        page_path = Path(directory, "demo.html")
        inspector.save(page_path)
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=CHROMIUM_ARGS
        )
        page = browser.new_page(offline=True, viewport={"width": 1280, "height": 1080})
        page.goto(f"{page_path.as_uri()}#call={call_number}&query={query}")
        page.screenshot(path=OUTPUT_PATH)


if __name__ == "__main__":
    main()
