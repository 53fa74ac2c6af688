"""Tools that are selected because the request or another selected tool implies them."""

import pytest
from langchain_core.tools import tool
from support.builders import make_tool

from langchain_continuity import ToolSelectionMiddleware

# Each shares a word with the requests, so it outranks a tool that shares none.
DISTRACTOR_TOOLS = [
    make_tool(f"rate_venue_{n}", description=f"Rates venue {n} of a trip, by its guests' votes.")
    for n in range(12)
]
MUSEUM_TOOL = make_tool("museum_hours", description="The opening hours of a museum on a trip.")


def select_tool_names(make_session, user_text, *tools, max_tools=4, **options):
    session = make_session(
        [ToolSelectionMiddleware(max_tools=max_tools, **options)], [*DISTRACTOR_TOOLS, *tools]
    )
    session.run_turn(user_text)
    return set(session.last_request.tool_names)


@pytest.mark.parametrize("path", ["~/trips/rome.md", "rome.txt", "/srv/trips/rome"])
def test_file_path_selects_read_and_write_tools(make_session, path):
    file_tools = [make_tool(name) for name in ("delete_file", "fs__read_file", "writeFile")]
    selected = select_tool_names(
        make_session,
        f"Put the museum hours of my trip in {path}.",
        MUSEUM_TOOL,
        *file_tools,
        max_tools=3,
    )
    assert {"museum_hours", "fs__read_file", "writeFile"} <= selected


@pytest.mark.parametrize(
    "address", ["museums.org", "www.rome.com.br/a/b.html", "https://a.it/b/c.pdf", "ana@rome.it"]
)
def test_url_or_email_address_does_not_select_file_tools(make_session, address):
    selected = select_tool_names(
        make_session, f"Trip: museum hours, from {address}", MUSEUM_TOOL, make_tool("write_file")
    )
    assert "write_file" not in selected


@pytest.mark.parametrize("name", ["zone-code", "zoneCode", "zone_code"])
def test_selects_tool_named_in_description_of_selected_tool(make_session, name):
    dependent_tool = make_tool(
        "museum_hours", description=f"Museum hours on a trip. Call {name} first."
    )
    assert name in select_tool_names(
        make_session, "Museum hours for my trip?", dependent_tool, make_tool(name)
    )


def test_selects_tool_that_returns_required_argument(make_session):
    @tool
    def museum_hours(latitude: float, lang: str = "en") -> str:
        """The opening hours of the nearest museum on a trip."""

    producer_tool = make_tool("pinpoint", description="Takes an address. Returns its latitude.")
    optional_producer_tool = make_tool("guess_tongue", description="Returns the lang.")
    selected = select_tool_names(
        make_session,
        "Museum hours for my trip?",
        museum_hours,
        producer_tool,
        optional_producer_tool,
    )
    assert "pinpoint" in selected
    assert "guess_tongue" not in selected


def test_implied_tool_is_subject_to_allow_policy(make_session):
    dependent_tool = make_tool(
        "museum_hours", description="Museum hours on a trip. Call zone_code first."
    )
    tools = [dependent_tool, make_tool("zone_code"), make_tool("write_file")]
    selected = select_tool_names(
        make_session,
        "Museum hours for my trip, in rome.txt",
        *tools,
        allow=lambda name, context: name not in ("zone_code", "write_file"),
    )
    assert "museum_hours" in selected
    assert selected.isdisjoint({"zone_code", "write_file"})


def test_ranks_tool_with_early_json_schema_draft(make_session):
    early_draft_tool = MUSEUM_TOOL.model_copy(
        update={"args_schema": {"properties": {}, "required": True}}
    )
    assert "museum_hours" in select_tool_names(
        make_session, "Museum hours for my trip?", early_draft_tool
    )
