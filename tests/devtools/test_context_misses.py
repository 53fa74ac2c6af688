"""The input cost of a replay, and which calls count as context misses."""

import ast
from pathlib import Path

import pytest
from langchain.agents.middleware import (
    ContextEditingMiddleware,
    SummarizationMiddleware,
    wrap_model_call,
)
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from support.builders import FILLER, make_history, make_tool_call_message

from langchain_continuity import CachePrices, context_stack
from langchain_continuity.devtools import baselines, required_values
from langchain_continuity.devtools.agent_setup import AgentSetup
from langchain_continuity.devtools.comparison import compare_runs
from langchain_continuity.devtools.logs.loader import Run
from langchain_continuity.devtools.prepared_run import PreparedRun
from langchain_continuity.devtools.replay import replay_run
from langchain_continuity.testing import RecordedRequest

CODE = "def total(prices):\n    subtotal = sum(prices)\n    return round(subtotal * rate)"


@wrap_model_call
def keep_last_message(request, handler):
    return handler(request.override(messages=request.messages[-1:]))


@wrap_model_call
def pass_through(request, handler):
    return handler(request)


def make_tool_invocation(name, result, **args):
    answer = make_tool_call_message((name, args))
    return [answer, ToolMessage(result, tool_call_id=answer.tool_calls[0]["id"])]


def find_missing_values(result, answer, system=""):
    """Return the values that `answer` uses and that are missing once `result` is omitted."""
    messages = [
        HumanMessage("Hi"),
        *make_tool_invocation("read", result),
        AIMessage("Read."),
        HumanMessage("Go on."),
    ]
    run = Run([*messages, answer], system)
    assert not replay_run(run, [pass_through], 4_000).context_misses
    misses = replay_run(run, [keep_last_message], 4_000).context_misses
    return [tuple(missing) for miss in misses for missing in miss.missing_values]


REUSED_VALUES = {
    "a code that it says": ("Ticket QX-4471.", AIMessage("See QX-4471."), "identifier", "QX-4471"),
    "a nested argument": (
        '{"user": "mia_li_36"}',
        make_tool_call_message(("book", {"people": [{"id": "mia_li_36"}]})),
        "identifier",
        "mia_li_36",
    ),
    "a phrase": (
        "Cabin: basic economy",
        make_tool_call_message(("book", {"c": "basic economy"})),
        "word",
        None,
    ),
    "a Chinese word": (
        "推荐北京烤鸭店。",
        make_tool_call_message(("book", {"name": "北京烤鸭"})),
        "word",
        "北京烤鸭",
    ),
    "a figure": ("Fare: 1250", AIMessage("It is $1,250."), "figure", "1250"),
    "a replaced line": (
        CODE,
        make_tool_call_message(("patch", {"before": "    subtotal = sum(prices)\n", "after": ""})),
        "line",
        "subtotal = sum(prices)",
    ),
}


@pytest.mark.parametrize("name", REUSED_VALUES)
def test_value_reused_from_omitted_message_is_context_miss(name):
    result, answer, kind, value = REUSED_VALUES[name]
    assert find_missing_values(result, answer) == [(kind, value or "basic economy", "m3")]


@pytest.mark.parametrize(
    ("result", "answer", "system"),
    [
        ("Nothing.", AIMessage("I opened QX-4471, for 1,250."), ""),
        ("Ticket QX-4471.", AIMessage("See QX-4471."), "The open ticket is QX-4471."),
        ("   120\tpass\n   121\tpass", AIMessage("Wait 120 seconds."), ""),
        (
            CODE,
            make_tool_call_message(
                ("write", {"text": "subtotal = sum(prices)\nprint(subtotal, flush=True)"})
            ),
            "",
        ),
    ],
    ids=["invented", "in the prompt", "a line number", "new code with a common line"],
)
def test_value_not_taken_from_history_is_not_context_miss(result, answer, system):
    assert not find_missing_values(result, answer, system)


@pytest.mark.parametrize("dropped", [False, True])
def test_required_value_is_searched_in_all_of_long_request(dropped):
    @wrap_model_call
    def drop_source_message(request, handler):
        messages = request.messages.copy()
        if dropped and messages[-1].text == "Use it.":
            messages[120] = HumanMessage("Gone.")
        return handler(request.override(messages=messages))

    history = make_history(130, "Mild.")
    history[120] = HumanMessage("It is order ZX-4417, for 1,250 euros.")
    run = Run([*history, HumanMessage("Use it."), AIMessage("Order ZX-4417 costs 1250.")])
    misses = replay_run(run, [drop_source_message], 100_000).context_misses
    expected = ["ZX-4417", "1250"] if dropped else []
    assert [missing.value for miss in misses for missing in miss.missing_values] == expected


def test_line_quoted_from_mid_word_is_required_value():
    line = "total of the prices in the cart and the rate"
    answer = make_tool_call_message(("edit", {"old": f"{line}\n"}))
    assert find_missing_values(f"sub{line}s\n{line[:20]} rate", answer)


def test_edit_is_required_value_despite_one_unseen_line():
    lines = [f"value = compute(the, next, {number})" for number in range(6)]
    messages = [HumanMessage("Hi"), *make_tool_invocation("read", "\n".join(lines[:5]))]
    for old in (f"{lines[4]}\n{lines[5]}", *(f"{line}\n" for line in lines[:4])):
        messages += make_tool_invocation("patch", "Done.", before=old)
    first_edit_values = required_values.find_required_values(messages)[1]
    assert [required.value for required in first_edit_values] == [lines[4]]


def test_number_is_required_only_for_argument_that_usually_repeats_one():
    messages = [HumanMessage("Refund 250, then 120.")]
    for amount, limit in ((250, 120), (120, 400)):
        messages += make_tool_invocation("refund", "Done.", amount=amount)
        messages += make_tool_invocation("list", "Listed.", limit=limit)
    actual = [
        [required.value for required in call_values]
        for call_values in required_values.find_required_values(messages)
    ]
    assert actual == [["250"], [], ["120"], []]


def test_required_values_module_imports_nothing_from_library():
    tree = ast.parse(Path(required_values.__file__).read_text(encoding="utf-8"))
    imports = [
        ast.unparse(node)
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert imports
    assert not any("continuity" in line or "from ." in line for line in imports)


def test_cost_sums_cache_reads_writes_and_recall_per_miss():
    messages = [HumanMessage("Ticket QX-4471."), AIMessage("Noted."), HumanMessage("Which?")]
    run = Run([*messages, AIMessage("QX-4471")])
    first_tokens, second_tokens, last_message_tokens, empty_tokens = (
        RecordedRequest(sent, []).tokens for sent in (messages[:1], messages, messages[2:], [])
    )
    prepared_run = PreparedRun(run, AgentSetup(prices=CachePrices(read=0.1, write=2, minimum=0)))
    full_history_cost = 2 * first_tokens + 0.1 * first_tokens + 2 * (second_tokens - first_tokens)
    assert (
        prepared_run.compute_unmanaged_totals(99).cost
        == replay_run(prepared_run, [pass_through], 99).cost
        == pytest.approx(full_history_cost)
    )
    recall_cost = 5 * 40 + 0.1 * last_message_tokens + 2 * 600
    truncated_cost = (
        2 * first_tokens
        + 0.1 * empty_tokens
        + 2 * (last_message_tokens - empty_tokens)
        + recall_cost
    )
    assert replay_run(prepared_run, [keep_last_message], 99).cost == pytest.approx(truncated_cost)
    # These requests are below the default cacheable minimum.
    assert replay_run(run, [pass_through], 99).cost == first_tokens + second_tokens


def make_tracking_run():
    messages = []
    for number in range(14):
        messages += [HumanMessage(f"Check parcel {number}.")]
        messages += make_tool_invocation(
            "track", f"Parcel P-{number}00. {FILLER * 30}", parcel=number
        )
        messages += [AIMessage(f"It left after P-{number // 3}00.")]
    return Run(
        messages, "You track parcels.", [{"name": "track", "description": "", "parameters": {}}]
    )


def test_fast_replay_matches_create_agent():
    """A third-party middleware forces the replay to run through `create_agent`."""
    run = make_tracking_run()
    fast_totals = replay_run(run, context_stack(3_000), 3_000)
    agent_totals = replay_run(run, [pass_through, *context_stack(3_000)], 3_000)
    assert fast_totals == agent_totals
    assert fast_totals.tokens < fast_totals.unmanaged_tokens


def test_baselines_match_langchain_middlewares():
    prepared_run = PreparedRun(make_tracking_run())
    counter = prepared_run.setup.counter
    summarizer = baselines.ScriptedSummarizer(600)

    def count_tokens(messages):
        return sum(size for _, size in RecordedRequest(list(messages), []).parts[1:])

    options = baselines.build_summarization_options(3_000)
    langchain_middlewares = {
        baselines.SummarizationBaseline: SummarizationMiddleware(
            summarizer.model, token_counter=count_tokens, **options
        ),
        baselines.ContextEditingBaseline: ContextEditingMiddleware(
            edits=[baselines.build_clear_tool_uses_edit(3_000)]
        ),
    }
    for baseline_class, middleware in langchain_middlewares.items():
        totals = replay_run(prepared_run, [baseline_class(3_000, counter)], 3_000)
        assert totals == replay_run(prepared_run, [middleware], 3_000)
        assert totals.tokens < totals.unmanaged_tokens


def test_each_report_has_cost_and_missing_values():
    messages = [HumanMessage("Ticket QX-4471."), AIMessage("Noted."), *make_history(2)]
    messages += [HumanMessage("Which?"), AIMessage("QX-4471")]
    messages += [HumanMessage(FILLER * 400), AIMessage("That is long.")]
    stack = [keep_last_message, *context_stack(2_000)]
    result, reports = compare_runs(
        [Run(messages, name="t")], stack, 2_000, AgentSetup(), record=True
    )
    missing = {"kind": "identifier", "value": "QX-4471", "ref": "m1"}
    assert [report.missing_values for report in reports] == [[], [], [], [missing], []]
    assert sum(report.cost for report in reports) == result.managed.cost
    assert sum(report.unmanaged_cost for report in reports) == result.managed.unmanaged_cost
    assert reports[-1].error
    assert (result.managed.calls, result.managed.refused) == (4, 1)
    assert "Short: call 4 of 't' lacked the identifier 'QX-4471' from m1" in str(result)
