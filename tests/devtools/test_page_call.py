"""The inspector page's view of one model call, in headless Chromium."""

import pytest
from langchain.agents.middleware import dynamic_prompt, wrap_model_call
from langchain_core.messages import AIMessage, HumanMessage
from support.builders import FILLER, make_history, make_tool, make_tool_call_message
from support.inspector import (
    LONG_RESULT,
    NEEDLE,
    compact_needle,
    get_marked_calls,
    make_recording_session,
    read_source_dialog,
    record_subagent_runs,
    search_for,
    select_call,
)
from support.session import AgentSession
from support.summaries import create_summary_model

from langchain_continuity import (
    BudgetExceededError,
    CompactionStrategy,
    ContextReport,
    Fact,
    Inspector,
    Pin,
    ProvenanceSummarizationMiddleware,
    RetainedLine,
    ToolSelectionMiddleware,
    context_stack,
    context_update,
    fact_artifact,
)
from langchain_continuity.compaction.packet import Line
from langchain_continuity.devtools.cli import main
from langchain_continuity.devtools.inspector import MAX_TEXT_LENGTH

pytestmark = pytest.mark.slow

MARKUP = (
    '</script><script>document.title="ran"</script><img src=x onerror=\'document.title="ran"\'>'
    "<!--<script></textarea></iframe>{{script}} &amp; \u2028渡轮"
)


def locate_ref(page, part, name):
    return page.locator(f"{part} .ref:text-is('{name}')")


def test_demo_page_shows_sections_compactions_and_omissions(open_page, tmp_path, capsys):
    assert main(["demo", "--full", "--html", str(tmp_path / "demo.html")]) == 0
    output = capsys.readouterr().out
    page = open_page(tmp_path / "demo.html")
    compacted_calls = [
        int(line.split()[0]) for line in output.splitlines() if "<< compacted" in line
    ]
    assert get_marked_calls(page, "compaction") == compacted_calls != []
    for selector in (
        ".budget",
        ".unmanaged",
        ".cost",
        ".library",
        ".break",
        "[data-section=packet]",
    ):
        assert page.get_attribute(f"#chart {selector}", "d")
    page.click("#jumps >> text=compaction")
    assert page.input_value("#number") == str(compacted_calls[0])
    select_call(page, compacted_calls[-1])
    assert "folded into the packet" in page.inner_text("#left-out")
    assert "Cache broken by compaction" in page.inner_text("#changes")
    assert "needs manual review" in page.inner_text("#request")
    assert "the order is 72" in read_source_dialog(page, locate_ref(page, "#request", "m3"))[0]


def test_summary_claim_links_to_source_absent_from_all_requests(open_page):
    summary_model = create_summary_model("facts:\n- The ferry was crowded. [m42]")
    session = make_recording_session(model=summary_model)
    history = make_history(80)
    history[41].content = f"{'so ' * 250}the ferry was crowded, as the harbour master had warned."
    session.run_turn([*history, "Thanks."], **context_update(compact=True))
    page = open_page(session.reports)
    assert "The ferry was crowded." in page.inner_text("#request")
    assert "harbour master" in read_source_dialog(page, locate_ref(page, "#request", "m42"))[0]


@pytest.mark.parametrize("call_number", [2, 3])
def test_truncated_result_opens_original_beside_excerpt(open_page, call_number):
    session = make_recording_session([make_tool("get", LONG_RESULT), make_tool("nothing", "")])
    excerpt = session.call_tool("get").text
    session.call_tool("nothing")
    page = open_page(session.reports)
    assert get_marked_calls(page, "shortened") == [2]
    select_call(page, call_number)
    for link in (locate_ref(page, "#left-out", "m3"), locate_ref(page, "#request", "m3")):
        if not link.count():
            page.click("#request summary:has-text('m3 tool get')")
        original, sent_text = read_source_dialog(page, link)
        assert original.endswith(LONG_RESULT)
        assert f"{len(LONG_RESULT):,} characters" in original
        assert sent_text.endswith(excerpt)
        assert NEEDLE not in sent_text


def test_original_over_length_limit_is_truncated_with_notice(open_page):
    session = make_recording_session(
        [make_tool("get", f"{'word ' * 19}word\n" * (MAX_TEXT_LENGTH // 100 + 1))]
    )
    session.call_tool("get")
    page = open_page(session.reports)
    search_for(page, "Go ahead")
    assert "first 1,000,000 characters of 1 longer message" in page.inner_text("#results")
    original, _ = read_source_dialog(page, locate_ref(page, "#left-out", "m3"))
    assert "the first 1,000,000 of 1,000,100 characters" in original


def test_subagent_is_labelled_and_refs_resolve_per_thread(open_page):
    page = open_page(record_subagent_runs().reports)
    threads = {
        "t1": "The parent's result.",
        "t1 / subagent researcher": "About ferries.",
        "t1 / subagent researcher 2": "About tides.",
    }
    assert page.locator("#thread-table .ref").all_inner_texts() == list(threads)
    for name, first_line in threads.items():
        page.select_option("#thread", label=name)
        assert first_line in read_source_dialog(page, locate_ref(page, "#left-out", "m3"))[0]
        assert page.is_visible("#whose") == ("subagent" in name)
    page.click("#whose >> text=call 2 of t1")
    assert '{"topic":"tides"}' in page.inner_text("#answer")


def test_runs_without_thread_id_keep_separate_messages(open_page):
    results = [f"Second run.\n{LONG_RESULT}", f"First run.\n{LONG_RESULT}"]
    inspector = Inspector()
    stack = context_stack(4_000, on_report=inspector, record_requests=True)
    session = AgentSession(stack, [make_tool("get", lambda: results.pop())], checkpointer=None)
    # Both runs share this object, so their first messages have the same ID.
    question = HumanMessage("Look it up.")
    for _ in range(2):
        session.model.replies = [make_tool_call_message("get"), "Done."]
        session.agent.invoke({"messages": [question]})
    page = open_page(inspector.reports)
    for name, first_line in {"run 1": "First run.", "run 2": "Second run."}.items():
        page.select_option("#thread", label=name)
        assert first_line in read_source_dialog(page, locate_ref(page, "#left-out", "m3"))[0]


def test_ref_resolves_to_own_branch_after_time_travel(open_page):
    results = [f"Second try.\n{LONG_RESULT}", f"First try.\n{LONG_RESULT}"]
    inspector = Inspector()
    stack = context_stack(4_000, on_report=inspector, record_requests=True)
    session = AgentSession(stack, [make_tool("get", lambda: results.pop())])
    session.run_turn("Hello.")
    fork_config = session.state.config
    session.call_tool("get")
    session.model.replies = [make_tool_call_message("get"), "Done."]
    session.agent.invoke({"messages": ["Go ahead."]}, fork_config)
    page = open_page(inspector.reports)
    for call_number, first_line in {3: "First try.", 5: "Second try."}.items():
        select_call(page, call_number)
        assert first_line in read_source_dialog(page, locate_ref(page, "#left-out", "m5"))[0]


def test_single_report_lists_and_opens_every_compacted_message(open_page):
    session = compact_needle(make_recording_session())
    session.run_turn("Thanks.")
    report = session.reports[-1]
    messages = session.state.values["messages"]
    page = open_page([ContextReport.model_validate_json(report.model_dump_json())])
    sent_refs = {message["ref"] for message in report.request}
    compacted_texts = {
        f"m{n}": m.text for n, m in enumerate(messages[:-1], 1) if f"m{n}" not in sent_refs
    }
    page.click(".range summary")
    page.locator(".folded").first.wait_for()
    assert page.locator(".folded .ref").all_inner_texts() == list(compacted_texts)
    for name in (min(compacted_texts), "m6", max(compacted_texts)):
        original, _ = read_source_dialog(page, locate_ref(page, ".folded", name))
        assert original.endswith(compacted_texts[name])
    assert "quoted whole" not in page.inner_text(".folded:has(.ref:text-is('m6'))")
    assert page.locator(".folded:has-text('quoted whole')").count()
    original, _ = read_source_dialog(page, page.locator("#request pre .ref"))
    assert original.endswith(tuple(compacted_texts.values()))


def test_compacted_messages_are_labelled_by_what_request_quotes(open_page):
    class Strategy(CompactionStrategy):
        def select_lines(self, history):
            texts = {2: "get(page=1) → …", 6: "get(page=3) → Third page."}
            for index, text in texts.items():
                yield RetainedLine(index, Line(section="record", ref=f"m{index + 1}", text=text))

    pages = ["First page.", "Second page.", "Third page."]
    use = [ProvenanceSummarizationMiddleware(strategy=Strategy())]
    session = make_recording_session([make_tool("get", lambda page: pages[page - 1])], use=use)
    calls = [make_tool_call_message(("get", {"page": number})) for number in (1, 2, 3)]
    session.run_turn("Read.", *calls, FILLER * 200)
    pin = Pin(message_id=session.state.values["messages"][4].id)
    session.run_turn("Thanks.", **context_update(compact=True, pins=[pin]))
    page = open_page(session.reports)
    page.click(".range summary")
    page.locator(".folded").first.wait_for()
    assert page.locator(".folded > :last-child").all_inner_texts()[1:7] == [
        *("quoted in part", "not shown"),
        *("not shown", "quoted whole"),
        *("quoted in part", "quoted whole"),
    ]


def test_refs_resolve_when_other_middleware_drops_and_adds_messages(open_page):
    @wrap_model_call
    def edit_messages(request, handler):
        retained = request.messages[2:] or request.messages
        return handler(request.override(messages=[*retained, HumanMessage("Be brief.")]))

    stack = context_stack(4_000, record_requests=True)
    session = AgentSession([edit_messages, *stack], [make_tool("get", LONG_RESULT)])
    session.run_turn("Hello.")
    session.call_tool("get")
    page = open_page(session.reports)
    assert read_source_dialog(page, locate_ref(page, "#left-out", "m5"))[0].endswith(LONG_RESULT)
    assert page.locator("#request summary:has-text('m5')").count() == 1


def test_ref_like_message_text_is_not_linked(open_page):
    user_text = "m5.large or m2 instances, like m3-m4?\nm5 user: yes\n```\nm1: no"
    session = make_recording_session([make_tool("get", "m2 is the size.\nm4: is not.")])
    session.run_turn(
        "Hello.", FILLER * 250, **context_update(pins=[Pin(name="m2 quota", text="m1: 4")])
    )
    session.run_turn(user_text, make_tool_call_message(("get", {"size": "m1"})), "Yes.")
    session.run_turn("Thanks.", **context_update(compact=True))
    page = open_page(session.reports)
    page.click("#request summary:has-text('pinned')")
    page.locator("#request pre:has-text('m2 quota')").wait_for()
    assert "m5.large or m2" in page.text_content(".message[open]:has-text('packet') pre")
    links = page.locator("#request pre .ref").all_inner_texts()
    assert {"m3", "m5"} <= set(links)
    assert len(links) == len(set(links))
    assert not page.locator("#request pre:has-text('m2 quota') .ref").count()
    following_texts = page.locator("#request pre .ref").evaluate_all(
        "links => links.map(link => link.nextSibling.textContent)"
    )
    assert not any(
        text.startswith((".large", " instances", ": no", ": is not")) for text in following_texts
    )


def test_facts_show_status_history_and_sources(open_page):
    def lookup(**_):
        return "It is gold now.", fact_artifact(Fact(key="plan", value="gold", version=2))

    session = make_recording_session(
        [make_tool("lookup", lookup, response_format="content_and_artifact")]
    )
    facts = [
        Fact(key="plan", value="tin", origin="tool", version=1),
        Fact(key="refund", value=40, status="pending"),
        Fact(key="call back", value="today", status="done", origin="assistant"),
        Fact(key="invoice", value=0, status="done"),
    ]
    session.run_turn("Hi.", **context_update(facts=facts))
    session.call_tool("lookup")
    page = open_page(session.reports)
    facts_text = page.inner_text("#facts")
    assert "plan: gold (tool, m5, version 2)\nreplaced tin" in facts_text
    for line in ("refund: 40 pending", "call back: today pending", "invoice: 0 done"):
        assert line in facts_text
    assert "It is gold now." in read_source_dialog(page, page.locator("#facts .ref"))[0]
    select_call(page, 1)
    assert "plan: tin" in page.inner_text("#facts")


def test_call_shows_response_and_withheld_tools(open_page):
    selection = ToolSelectionMiddleware(allow=lambda name, _: name != "refund")
    session = make_recording_session([make_tool("get"), make_tool("refund")], use=[selection])
    malformed = {"name": "get", "args": '{"order": 7', "id": "c1", "error": None}
    session.run_turn(
        "Hello.", make_tool_call_message(("get", {"order": 72}), content="One moment."), "Done."
    )
    session.run_turn("Again.", AIMessage("", invalid_tool_calls=[malformed]))
    page = open_page(session.reports)
    select_call(page, 1)
    assert all(text in page.inner_text("#answer") for text in ("One moment.", '{"order":72}'))
    assert page.locator("#tools .withheld .chip").all_inner_texts() == ["refund"]
    assert "refund" not in page.inner_text("#tools .offered")
    select_call(page, 3)
    assert '{"order": 7' in page.inner_text("#answer")


def test_prefix_break_shows_diff(open_page):
    settings = {"time": "09:00", "allowed": {"get"}}
    prompt = dynamic_prompt(lambda _: f"You help with orders. It is {settings['time']}. Be brief.")
    selection = ToolSelectionMiddleware(allow=lambda name, _: name in settings["allowed"])
    stack = context_stack(4_000, use=[selection], record_requests=True)
    session = AgentSession([prompt, *stack], [make_tool("get"), make_tool("refund")])
    for change in ({}, {}, {"time": "17:45"}, {"allowed": {"refund"}}):
        settings |= change
        session.run_turn("Hello.", FILLER * 40)
    session.run_turn("Thanks.", **context_update(compact=True))
    page = open_page(session.reports)
    assert get_marked_calls(page, "break") == [3, 4, 5]
    changes = page.inner_text("#changes")
    assert "Taken out\nm" in changes
    assert "Put in\npacket" in changes
    select_call(page, 4)
    assert "Tools added\nrefund\nTools removed\nget" in page.inner_text("#changes")
    select_call(page, 3)
    assert [page.inner_text(f"#changes {tag}") for tag in ("del", "ins")] == ["09:00", "17:45"]
    select_call(page, 2)
    assert page.is_hidden("#changes")


def test_live_call_before_recall_is_marked_as_context_miss(open_page):
    session = make_recording_session([make_tool("get", LONG_RESULT)])
    session.run_turn(
        "Where is it?",
        make_tool_call_message("get"),
        make_tool_call_message(("recall", {"query": "lantern"})),
        "There.",
    )
    page = open_page(session.reports)
    assert get_marked_calls(page, "short") == [2]
    assert 'recall({"query":"lantern"})' in page.inner_text("#lacked")


def test_rejected_and_failed_calls_are_shown_but_not_counted(open_page):
    inspector = Inspector()
    session = AgentSession(context_stack(2_000, on_report=inspector))
    session.run_turn("Hello.", make_tool_call_message("launch"), "Done.")
    with pytest.raises(TimeoutError):
        session.run_turn("Still there?", TimeoutError("no answer in 30 s"))
    with pytest.raises(BudgetExceededError):
        session.run_turn(FILLER * 900)
    page = open_page(inspector.reports)
    sent_tokens = sum(r.tokens for r in session.model.requests[:2])
    totals = page.inner_text("#totals")
    assert (
        f"Model calls\n2\nnot counting 1 refused and 1 failed\nTokens sent\n{sent_tokens:,}\n"
        in totals
    )
    assert get_marked_calls(page, "problem") == [1, 3, 4]
    assert "Refused, and not sent. The essentials need" in page.inner_text("#figures")
    select_call(page, 3)
    assert "Failed. TimeoutError: no answer in 30 s" in page.inner_text("#figures")
    select_call(page, 1)
    assert "launch (not offered)" in page.inner_text("#answer")
    search_for(page, "Hello")
    assert all("record_requests" in page.inner_text(part) for part in ("#request", "#results"))


def test_page_without_reports_shows_empty_state(open_page):
    assert "No model calls yet." in open_page([]).inner_text("body")


def test_transcript_text_is_escaped_in_file_and_notebook(open_page, tmp_path):
    session = make_recording_session()
    session.thread_id = MARKUP
    facts = context_update(facts=[Fact(key=MARKUP, value=MARKUP)])
    session.run_turn(
        MARKUP, make_tool_call_message((MARKUP, {MARKUP: float("nan")})), "Done.", **facts
    )
    session.run_turn(MARKUP + "\ud800", MARKUP)
    markup_fields = {
        "model": MARKUP,
        "events": [MARKUP],
        "sections": {MARKUP: 5},
        "prefix_break": MARKUP,
    }
    markup_fields["withheld_tools"] = [MARKUP]
    other = session.reports[0].model_copy(update={"thread_id": "constructor", "error": MARKUP})
    reports = [other, *session.reports[:-1], session.reports[-1].model_copy(update=markup_fields)]
    notebook = tmp_path / "notebook.html"
    notebook.write_text(
        f'<meta charset="utf-8">{Inspector(reports)._repr_html_()}', encoding="utf-8"
    )
    for source in (reports, notebook):
        page = open_page(source)
        frame = page.frames[-1]
        frame.locator("#thread-table .ref").last.click()
        search_for(frame, MARKUP)
        assert "could see it on 3 calls" in frame.inner_text("#results")
        assert frame.locator("#request pre").last.text_content().startswith(MARKUP)
        selectors = (
            "#facts",
            "#figures",
            "#legend",
            "#answer",
            "#changes",
            "#tools",
            "#thread-table",
        )
        assert all(MARKUP in frame.text_content(selector) for selector in selectors)
        assert MARKUP in read_source_dialog(frame, locate_ref(frame, "#results", "m1"))[0]
        assert frame.title() == "Context inspector"
        assert not frame.locator("img").count()
    assert page.get_attribute("iframe", "sandbox") == "allow-scripts"
