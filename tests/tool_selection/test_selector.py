"""Which tools `ToolSelectionMiddleware` includes in a request."""

from dataclasses import dataclass

import pytest
from langchain.agents.middleware import AgentMiddleware
from support.builders import make_tool, make_tool_call_message
from support.embeddings import KeywordEmbeddings

from langchain_continuity import ToolSelectionMiddleware, context_stack

DESCRIPTIONS = {
    "getWeatherForecast": "The forecast for a city.",
    "refund_order": "Refunds an order.",
    "lookup_order": "Looks up an order.",
    "convert_currency": "Converts money between currencies.",
    "consultar_matricula": "Consulta as matrículas de um aluno.",
    "query_trains": "查询火车票的余票和价格",
    "uchet": "Возвращает список накладных",
}
CATALOGUE = [make_tool(name, description=text) for name, text in DESCRIPTIONS.items()] + [
    make_tool(f"tend_plot_{n}", description=f"Tends garden plot {n}.") for n in range(30)
]
BUILTIN_TOOL_NAMES = {"find_tools", "recall", "note_fact"}


def get_selected_tools(session):
    return [name for name in session.last_request.tool_names if name not in BUILTIN_TOOL_NAMES]


@pytest.mark.parametrize(
    ("user_text", "expected"),
    [
        ("What is the weather like?", "getWeatherForecast"),
        ("I want my orders refunded", "refund_order"),
        ("Minha MATRICULA foi consultada?", "consultar_matricula"),
        ("明天还有火车票吗", "query_trains"),
        ("Покажи накладные", "uchet"),
    ],
)
def test_selects_tool_across_scripts_accents_and_inflections(make_session, user_text, expected):
    session = make_session([ToolSelectionMiddleware(max_tools=1)], CATALOGUE)
    session.run_turn(user_text)
    assert get_selected_tools(session) == [expected]
    assert len(session.model.requests) == 1


def test_selects_tool_for_each_intent(make_session):
    session = make_session([ToolSelectionMiddleware(max_tools=4)], CATALOGUE)
    session.run_turn("Tend garden plot 7, then convert 5 euros and check the forecast.")
    assert {"tend_plot_7", "convert_currency", "getWeatherForecast"} <= set(
        get_selected_tools(session)
    )


@pytest.mark.parametrize("filler_count", [0, 10])
def test_short_intent_outranks_secondary_tools_of_long_intent(make_session, filler_count):
    best_match = make_tool("tend", description="Tends a shady walled herb garden.")
    secondary_tools = [
        make_tool(f"plan_{n}", description="Plans a shady walled herb garden.") for n in "xy"
    ]
    unrelated_tools = [make_tool(f"other_{n}") for n in range(200)]
    session = make_session(
        [ToolSelectionMiddleware(max_tools=2)],
        [best_match, *secondary_tools, *CATALOGUE[:7], *unrelated_tools],
    )
    session.run_turn(
        "Weather forecast? Tend my shady walled herb garden. " + "That is so. " * filler_count
    )
    assert get_selected_tools(session) == ["tend", "getWeatherForecast"]


def test_follow_up_keeps_selected_tools_and_prefix(make_session):
    session = make_session([ToolSelectionMiddleware(max_tools=3)], CATALOGUE)
    session.run_turn("Could I get a refund for my order?", "Shall I?")
    session.run_turn("Do it")
    assert "refund_order" in get_selected_tools(session)
    assert session.last_request.extends(session.model.requests[0])


def test_follow_up_selects_earlier_tool_without_checkpointer(make_session):
    session = make_session([ToolSelectionMiddleware(max_tools=1)], CATALOGUE, checkpointer=None)
    session.run_turn(
        [("user", "Could I get a refund?"), ("assistant", "Shall I?"), ("user", "Do it")]
    )
    assert get_selected_tools(session) == ["refund_order"]


def test_new_task_breaks_prefix_once(make_session):
    session = make_session([ToolSelectionMiddleware(max_tools=3)], CATALOGUE)
    for user_text in ("Refund my order.", "Convert some euros.", "And convert dollars."):
        session.run_turn(user_text)
    assert [report.prefix_break for report in session.reports] == [None, "the tools", None]


def test_tool_order_is_independent_of_discovery_order(make_session):
    selections = []
    for queries in (["forecast", "convert currency"], ["convert currency", "forecast"]):
        session = make_session([ToolSelectionMiddleware(max_tools=2)], CATALOGUE)
        session.run_turn(
            "Hi",
            *(make_tool_call_message(("find_tools", {"query": query})) for query in queries),
            "Done.",
        )
        selections.append(get_selected_tools(session))
    assert selections[0] == selections[1] == ["getWeatherForecast", "convert_currency"]


def test_find_tools_enables_deferred_tool(make_session):
    session = make_session([ToolSelectionMiddleware(max_tools=2)], CATALOGUE)
    session.run_turn("Refund my order.")
    assert "convert_currency" not in get_selected_tools(session)
    assert "convert_currency" in session.call_tool("find_tools", query="exchange money").text
    assert "convert_currency" in get_selected_tools(session)


def test_always_and_groups_options(make_session):
    options = {"always": ["uchet"], "groups": [["convert_currency", "tend_plot_3"]]}
    session = make_session([ToolSelectionMiddleware(max_tools=2, **options)], CATALOGUE)
    session.run_turn("Convert this.")
    assert get_selected_tools(session) == ["convert_currency", "uchet", "tend_plot_3"]


def test_tool_named_tool_search_gets_no_special_treatment(make_session):
    session = make_session(
        [ToolSelectionMiddleware(max_tools=1)], [*CATALOGUE, make_tool("tool_search")]
    )
    session.run_turn("The forecast?")
    assert get_selected_tools(session) == ["getWeatherForecast"]


def test_small_catalogue_is_not_filtered(make_session):
    session = make_session(context_stack(8_000), CATALOGUE[:15])
    session.run_turn("Hello")
    assert get_selected_tools(session) == [tool.name for tool in CATALOGUE[:15]]
    assert "find_tools" not in session.last_request.tool_names


def test_selects_tool_added_at_run_time(make_session):
    added_tool = make_tool("translate_text")

    class AddToolMiddleware(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            return handler(request.override(tools=[*request.tools, added_tool]))

        async def awrap_model_call(self, request, handler):
            return await self.wrap_model_call(request, handler)

    session = make_session([AddToolMiddleware(), ToolSelectionMiddleware(max_tools=1)], CATALOGUE)
    session.run_turn("Translate this.")
    assert get_selected_tools(session) == ["translate_text"]


@dataclass
class RoleContext:
    role: str


@pytest.mark.parametrize("policy", ["refuses", "raises"])
def test_forbidden_tool_is_never_run_or_listed(make_session, policy):
    executions = []

    def allow(name, context):
        if name == "wipe_ledger" and context.role != "admin":
            if policy == "raises":
                raise ZeroDivisionError
            return False
        return True

    def wipe():
        executions.append(1)
        return "wiped"

    tools = [*CATALOGUE, make_tool("wipe_ledger", wipe)]
    session = make_session(
        [ToolSelectionMiddleware(allow=allow)], tools, context=RoleContext("admin")
    )
    session.run_turn("Wipe the ledger.")
    assert "wipe_ledger" in get_selected_tools(session)

    session.context = RoleContext("guest")
    assert "wipe_ledger" not in session.call_tool("find_tools", query="wipe ledger").text
    assert "wipe_ledger" not in session.call_tool("no_such_tool").text
    assert session.call_tool("wipe_ledger").status == "error"
    assert not executions
    assert all("wipe_ledger" not in request.tool_names for request in session.model.requests[1:])
    assert session.reports[-2].unoffered_calls == ["wipe_ledger"]


@pytest.mark.parametrize("query", [None, 7, {"a": 1}])
def test_malformed_find_tools_query_changes_nothing(make_session, query):
    session = make_session([ToolSelectionMiddleware(max_tools=2)], CATALOGUE)
    session.run_turn(
        "Refund my order.", make_tool_call_message(("find_tools", {"query": query})), "Done."
    )
    assert session.last_request.messages[-1].status == "error"
    assert session.last_request.extends(session.model.requests[0])


def test_embeddings_select_tool_without_shared_terms(make_session):
    session = make_session(
        [
            ToolSelectionMiddleware(
                max_tools=1, embeddings=KeywordEmbeddings("umbrella", "forecast")
            )
        ],
        CATALOGUE,
    )
    session.run_turn("Umbrella or no umbrella?")
    assert get_selected_tools(session) == ["getWeatherForecast"]


@pytest.mark.parametrize(
    "embeddings",
    [KeywordEmbeddings("火车票吗", "plot 1"), KeywordEmbeddings(None)],
    ids=["wrong", "raises"],
)
def test_unhelpful_embeddings_do_not_degrade_lexical_ranking(make_session, embeddings):
    session = make_session([ToolSelectionMiddleware(max_tools=1, embeddings=embeddings)], CATALOGUE)
    session.run_turn("明天还有火车票吗")
    assert get_selected_tools(session) == ["query_trains"]


def test_strong_semantic_match_outranks_common_term(make_session):
    embeddings = KeywordEmbeddings("umbrella", "forecast")
    session = make_session([ToolSelectionMiddleware(max_tools=1, embeddings=embeddings)], CATALOGUE)
    session.run_turn("Do I need an umbrella in the garden?")
    assert get_selected_tools(session) == ["getWeatherForecast"]


def test_uniform_embeddings_do_not_change_ranking(make_session):
    session = make_session(
        [ToolSelectionMiddleware(max_tools=3, embeddings=KeywordEmbeddings("zebra"))], CATALOGUE
    )
    session.run_turn("Convert?")
    assert get_selected_tools(session) == ["getWeatherForecast", "refund_order", "convert_currency"]


def test_embedding_calls_are_bounded_for_many_clauses(make_session):
    embedded_queries = []

    class RecordingEmbeddings(KeywordEmbeddings):
        def embed_query(self, text):
            if text.startswith("Tend"):
                embedded_queries.append(text)
            return super().embed_query(text)

    session = make_session(
        [ToolSelectionMiddleware(max_tools=12, embeddings=RecordingEmbeddings("forecast"))],
        CATALOGUE,
    )
    session.run_turn(" ".join(f"Tend plot {n}." for n in range(100)))
    assert len(embedded_queries) == 9
