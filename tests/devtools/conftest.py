import shutil

import pytest

from langchain_continuity import Inspector


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline_flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=chromium, args=offline_flags)


@pytest.fixture
def open_page(browser, tmp_path):
    """Yield a function that opens reports or an HTML file. A script error or fetch fails."""
    page = browser.new_page(offline=True)
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))

    def record_fetch(request):
        if not request.url.partition("#")[0].endswith(".html"):
            problems.append(request.url)

    page.on("request", record_fetch)

    def load_page(source):
        path = source
        if isinstance(source, list):
            path = tmp_path / "page.html"
            Inspector(source).save(path)
        page.goto(path.as_uri())
        return page

    yield load_page
    page.close()
    assert not problems
