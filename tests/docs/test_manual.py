"""The manual's snippets, the examples and the notebooks all run."""

import io
import re
import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support.providers.server import make_tool_reply

from langchain_continuity.devtools.cli import main
from langchain_continuity.request.records import ContextInjection
from langchain_continuity.state.record_store import RECORD_TYPES, ChecksummedRecord, Record

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def extract_snippets(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.fixture
def openai(start_provider, monkeypatch, tmp_path):
    """Point every OpenAI client at a local server."""
    provider = start_provider("completions")
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, provider.create_model().openai_api_base)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.chdir(tmp_path)
    return provider


def run_example(name):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.parametrize("page", list(filter(extract_snippets, PAGES)), ids=lambda page: page.name)
def test_page_snippets_run(page, openai):
    namespace = {"__name__": "__main__"}
    for snippet in extract_snippets(page):
        exec(compile(snippet, str(page), "exec"), namespace)
    assert not openai.rejections


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_each_guarantee_names_existing_test():
    page = (ROOT / "docs/guarantees.md").read_text(encoding="utf-8")
    referenced_tests = set(re.findall(r"`(test_\w+)`", page))
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/*.py"))
    assert len(referenced_tests) > 40
    assert referenced_tests <= set(re.findall(r"def (test_\w+)", sources))


def test_quick_start_example(openai, capsys):
    openai.replies = [make_tool_reply("lookup_order", order_id=27), "It has shipped.", "So has 72."]
    run_example("quick_start.py")
    assert capsys.readouterr().out.endswith("So has 72.\n")
    assert "Order 27 has shipped." in openai.last_request.text


def test_support_chat_example_resumes_thread(openai, monkeypatch, capsys):
    for user_text in ("My order is 72.\n", "Any news?\n"):
        monkeypatch.setattr(sys, "stdin", io.StringIO(user_text))
        run_example("support_chat.py")
    assert "2 earlier messages." in capsys.readouterr().out
    assert "My order is 72." in openai.last_request.text


def test_multi_tenant_example(openai, postgres_dsn, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", postgres_dsn)
    run_example("multi_tenant.py")
    observed = [
        ("gate 4" in request.text, "refund" in request.tool_names) for request in openai.requests
    ]
    assert observed == [(True, True), (False, False)]


def test_research_subagent_example(openai):
    task = make_tool_reply("research", task="Where did the board move?")
    openai.replies = [task, make_tool_reply("read_minutes", year=2019), "To Lisbon.", "Lisbon."]
    run_example("research_subagent.py")
    assert "moved to Lisbon" in openai.requests[2].text
    assert "cite your source" in openai.requests[2].text
    assert "To Lisbon." in openai.last_request.text
    assert "Meeting 5" not in openai.last_request.text


def test_custom_policies_example(capsys):
    run_example("custom_policies.py")
    output = capsys.readouterr().out
    assert "Late: P7, P407, P807" in output
    assert output.endswith("Deliver to: Braga\n")


def test_custom_strategy_example(capsys):
    run_example("custom_strategy.py")
    assert "Plan my trip to Lisbon." in capsys.readouterr().out


def test_own_stage_example(capsys):
    run_example("own_stage.py")
    *reports, _ = capsys.readouterr().out.split(" reused\n")
    assert ["escalation" in report for report in reports] == [False, False, True]


def test_own_graph_example(capsys):
    run_example("own_graph.py")
    assert capsys.readouterr().out.count("m3: 80 rows") == 2


def test_schema_page_lists_every_record_with_its_fields():
    page = (ROOT / "docs/storage.md").read_text(encoding="utf-8").partition("\n## Schema\n")[2]
    rows = dict(re.findall(r"(?m)^\| `(\w+)`(?: ✓)? \| ([^|]*) \|", page))
    for family, record_type in RECORD_TYPES.items():
        if record_type.__module__.startswith("langchain_continuity"):
            base_types = (ContextInjection, ChecksummedRecord, Record)
            base_type = next(base for base in base_types if issubclass(record_type, base))
            fields = {
                field.serialization_alias or field.alias or name
                for name, field in record_type.model_fields.items()
                if name not in base_type.model_fields
            }
            assert set(re.findall(r"`(\w+)`", rows.pop(family))) == fields, family
    assert not rows


def test_schema_page_marks_checksummed_records():
    page = (ROOT / "docs/storage.md").read_text(encoding="utf-8")
    expected_families = {
        family
        for family, record_type in RECORD_TYPES.items()
        if record_type.__module__.startswith("langchain_continuity")
        and issubclass(record_type, ChecksummedRecord)
        and not issubclass(record_type, ContextInjection)
    }
    assert set(re.findall(r"`(\w+)` ✓", page)) == expected_families


def test_api_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/generate_api.py"))
    committed_text = generator["API_PATH"].read_text(encoding="utf-8")
    assert committed_text == generator["render_api_reference"](), "Run docs/generate_api.py"


def test_readme_links_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    linked_pages = {ROOT / path for path in re.findall(r"\]\((docs/[^)#]+\.md)", readme)}
    assert linked_pages == set(ROOT.glob("docs/**/*.md"))


@pytest.mark.slow
def test_example_test_module_passes():
    command = [sys.executable, "-m", "pytest", "-q", "examples/test_my_agent.py"]
    assert "2 passed" in subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout


def test_demo_accepts_provider_model(openai, capsys):
    openai.default_reply = "A person will review it."
    assert main(["demo", "--model", "openai:gpt-5.4-mini"]) == 0
    assert "answer: A person will review it." in capsys.readouterr().out


EXPECTED_NOTEBOOK_OUTPUT = {
    "1": "Shortened to",
    "2": "Decision: manual review",
    "3": "| 10 | 920",
    "4": "sesame",
}


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_is_committed_with_outputs(path):
    def get_output_text():
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
        return "".join(output.get("text", "") for output in outputs)

    notebook = nbformat.read(path, as_version=4)
    assert EXPECTED_NOTEBOOK_OUTPUT[path.name[0]] in get_output_text()
    NotebookClient(notebook, timeout=300).execute()
    assert EXPECTED_NOTEBOOK_OUTPUT[path.name[0]] in get_output_text()
