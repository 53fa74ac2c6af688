"""`evaluate` and `evaluate_log`, with a rule-based model that knows only what it is sent."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import AIMessage, HumanMessage
from support.evaluation import (
    PLANTED_FACT,
    DropPlantedFact,
    respond_to_request,
    serve_rule_based_model,
    write_checkpoints,
)
from support.logs import run_cli, run_cli_json

from langchain_continuity import context_stack, evaluate_log
from langchain_continuity.devtools.evaluation.prompts import (
    GRADE_INSTRUCTIONS,
    QUESTION_INSTRUCTIONS,
    render_transcript,
)
from langchain_continuity.devtools.evaluation.results import Proportion
from langchain_continuity.testing import ScriptedChatModel, call_tool

BUDGET = 2_500
LOCKER_QUESTION = "What is the locker code?"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("log") / "threads.sqlite")


@pytest.fixture(autouse=True)
def change_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model():
    return ScriptedChatModel(default=respond_to_request)


@pytest.fixture
def openai(start_provider, monkeypatch):
    provider = serve_rule_based_model(start_provider("completions"))
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, provider.create_model().openai_api_base)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    return provider


def override_reply(instructions, reply):
    """Return a model that gives `reply` to the prompts with `instructions`."""

    def respond(request):
        return reply if request.messages[0].text == instructions else respond_to_request(request)

    return ScriptedChatModel(default=respond)


def list_lost_questions(evaluation, condition):
    return [result.question.question for result in evaluation.find_losses(condition)]


def test_reports_planted_loss_and_none_for_full_history(log, model):
    evaluation = evaluate_log(log, model, budget=100_000, middleware=[DropPlantedFact()])
    assert evaluation.count_unanswered("full") == (0, 2)
    assert evaluation.count_unanswered("summarization") == (0, 2)
    for condition in ("managed", "managed_with_recall"):
        assert list_lost_questions(evaluation, condition) == [LOCKER_QUESTION]
        assert evaluation.count_unanswered(condition, "detail") == (1, 1)
        assert evaluation.count_unanswered(condition, "user") == (0, 1)
    assert re.search(r"unanswered \(2\) +0% \(0-66\) +50% \(9-91\)", str(evaluation))
    assert f"{LOCKER_QUESTION!r}, from m3 of 't1'" in str(evaluation)


def test_unchanged_requests_lose_nothing_and_are_answered_once(log, model):
    evaluation = evaluate_log(log, model, budget=100_000, middleware=[])
    assert not any(result.lost_conditions for result in evaluation.results)
    assert {totals.relative_cost for totals in evaluation.totals.values()} == {1}
    assert len(model.requests) == 1 + 2 + 2  # The questions, two answers and two grades.


def test_recall_recovers_answer_that_request_omits(log, model):
    class HideUntilRecalled(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            if request.messages[-1].type == "tool":
                return handler(request)
            messages = [
                message.model_copy(update={"content": message.text.replace("4417.", "")})
                for message in request.messages
            ]
            return handler(request.override(messages=messages))

    evaluation = evaluate_log(log, model, middleware=[*context_stack(BUDGET), HideUntilRecalled()])
    assert list_lost_questions(evaluation, "managed") == [LOCKER_QUESTION]
    assert list_lost_questions(evaluation, "managed_with_recall") == []


@pytest.mark.parametrize("other_middleware", [[], [AgentMiddleware()]], ids=["pipeline", "graph"])
def test_questions_continue_from_replayed_compaction(log, model, other_middleware):
    reports = []
    middleware = [*other_middleware, *context_stack(BUDGET, on_report=reports.append)]
    evaluation = evaluate_log(log, model, middleware=middleware, question_count=1)
    recorded_call_count = evaluation.totals["managed"].calls
    assert any(report.compacted for report in reports[:recorded_call_count])
    assert not reports[recorded_call_count].compacted


def test_recall_rounds_are_limited(log):
    def respond(request):
        return call_tool("recall", ref="m1") if request.tools else respond_to_request(request)

    model = ScriptedChatModel(default=respond)
    evaluate_log(log, model, budget=BUDGET, question_count=1)
    assert sum(bool(request.tools) for request in model.requests) == 3


def test_command_runs_through_real_client(log, openai):
    arguments = (log, "--model", "openai:gpt-5.4", "--budget", BUDGET)
    expected_usage = run_cli_json("evaluate", *arguments, "--dry-run")
    assert not openai.requests

    output = run_cli_json("evaluate", *arguments)
    conditions = output["conditions"]
    lost_counts = [conditions[key]["lost"] for key in ("full", "managed_with_recall")]
    assert lost_counts == [0, 0]
    assert conditions["summarization"]["by_kind"]["detail"]["share"] == 1
    assert conditions["managed"]["bill"] == run_cli_json("replay", *arguments)["managed"]["bill"]
    assert not openai.rejections
    usage = output["usage"]
    assert usage["calls"] == len(openai.requests)
    assert usage["input_tokens"] == sum(request.tokens for request in openai.requests)
    assert usage["input_tokens"] < expected_usage["input_tokens"]

    repeated_output = run_cli_json("evaluate", *arguments)
    assert len(openai.requests) == usage["calls"] == repeated_output["usage"]["cached_replies"]
    assert repeated_output["questions"] == output["questions"]
    assert run_cli_json("evaluate", *arguments, "--dry-run")["calls"] == 0


def test_anthropic_client_accepts_prompts(log, claude):
    model = serve_rule_based_model(claude).create_model()
    evaluation = evaluate_log(log, model, budget=BUDGET)
    assert list_lost_questions(evaluation, "summarization") == [LOCKER_QUESTION]
    assert not claude.rejections


def test_estimate_precedes_first_call_and_approximates_usage(log, capsys):
    output_before_call = []

    def respond(request):
        output_before_call.append(capsys.readouterr().err)
        return respond_to_request(request)

    model = ScriptedChatModel(default=respond)
    evaluation = evaluate_log(log, model, budget=BUDGET, question_count=2)
    expected_tokens = re.match(r"Expected: ([\d,]+) input", output_before_call[0])[1]
    assert 1 <= int(expected_tokens.replace(",", "")) / evaluation.usage.input_tokens < 1.5
    assert "Thread 1 of 1" in capsys.readouterr().err


def test_estimate_above_cap_calls_no_model(log, openai, tmp_path):
    status, error = run_cli("evaluate", log, "--model", "openai:gpt-5.4", "--max-tokens", 1_000)
    assert status == 1
    assert "exceeds the cap of 1,000 tokens" in error
    assert not openai.requests
    assert not list(tmp_path.iterdir())


def test_stops_at_cap_and_resumes_without_repeating_calls(log, model):
    def respond_with_long_reasoning(request):
        usage = {"input_tokens": 0, "output_tokens": 100_000, "total_tokens": 100_000}
        return AIMessage(respond_to_request(request), usage_metadata=usage)

    costly_model = ScriptedChatModel(default=respond_with_long_reasoning)
    with pytest.raises(ValueError, match="Stopped at the cap of 200,000 tokens"):
        evaluate_log(log, costly_model, budget=BUDGET, max_tokens=200_000)
    assert len(costly_model.requests) == 2

    evaluation = evaluate_log(log, model, budget=BUDGET)
    assert evaluation.usage.cached_replies == 2
    assert not {r.text for r in costly_model.requests} & {r.text for r in model.requests}


def test_provider_error_keeps_earlier_replies(log, model):
    def fail_on_grading(request):
        if request.messages[0].text == GRADE_INSTRUCTIONS:
            raise ConnectionError
        return respond_to_request(request)

    failing_model = ScriptedChatModel(default=fail_on_grading)
    with pytest.raises(ConnectionError):
        evaluate_log(log, failing_model, budget=BUDGET)
    evaluate_log(log, model, budget=BUDGET)
    assert {request.messages[0].text for request in model.requests} == {GRADE_INSTRUCTIONS}


def test_damaged_cache_file_is_requested_again(log, model, tmp_path):
    options = {"budget": 100_000, "middleware": [], "cache_directory": tmp_path / "replies"}
    evaluate_log(log, model, **options)
    assert (tmp_path / "replies").stat().st_mode & 0o077 == 0
    next((tmp_path / "replies").glob("*.json")).write_text('{"text": "un')
    assert evaluate_log(log, model, **options).usage.calls == 1


def test_grader_sees_distinct_answers_and_no_condition(log, model):
    evaluate_log(log, model, budget=100_000, middleware=[DropPlantedFact()], question_count=1)
    grader_input = json.loads(model.requests[-1].messages[-1].text)
    assert sorted(grader_input.pop("answers")) == ["4417", "unknown"]
    assert list(grader_input.values()) == [LOCKER_QUESTION, "4417", PLANTED_FACT]


def test_question_needs_quote_from_thread(log):
    valid = {"kind": "detail", "question": LOCKER_QUESTION, "answer": 4417, "source": 900}
    items = [
        valid | {"question": "What is the safe code?", "quote": "The safe code is 1."},
        valid | {"question": "What is the gate code?", "quote": "gate", "kind": "trivia"},
        valid | {"quote": "the LOCKER\ncode"},
        "not an object",
    ]
    model = override_reply(QUESTION_INSTRUCTIONS, f"See [1]: {json.dumps(items)}")
    [result] = evaluate_log(log, model, budget=100_000, middleware=[]).results
    assert (result.question.answer, result.question.source) == ("4417", 3)


@pytest.mark.parametrize(
    ("instructions", "reply", "reason"),
    [
        (QUESTION_INSTRUCTIONS, "Sorry.", "has no JSON array"),
        (QUESTION_INSTRUCTIONS, "[]", "no question whose quote"),
        (GRADE_INSTRUCTIONS, '["great"]', "one grade for each answer"),
        (GRADE_INSTRUCTIONS, '["correct", "wrong"]', "one grade for each answer"),
    ],
    ids=["prose", "no questions", "invalid grade", "extra grade"],
)
def test_invalid_replies_raise_and_are_not_cached(log, model, instructions, reply, reason):
    options = {"budget": 100_000, "middleware": []}
    with pytest.raises(ValueError, match=f"Nothing was evaluated: .*{reason}"):
        evaluate_log(log, override_reply(instructions, reply), **options)
    assert len(evaluate_log(log, model, **options).results) == 2


def test_thread_without_valid_questions_is_skipped_and_counted(tmp_path, model):
    log = write_checkpoints(tmp_path / "two.sqlite", ["t1", "t2"])
    model.replies = ["Sorry.", "Sorry."]
    evaluation = evaluate_log(log, model, budget=100_000, middleware=[])
    assert len({result.thread for result in evaluation.results}) == 1
    assert "Skipped 1 time: the model's reply has no JSON array." in evaluation.notes


def test_thread_longer_than_window_is_truncated(log):
    model = ScriptedChatModel(default=respond_to_request, profile={"max_input_tokens": 5_000})
    evaluation = evaluate_log(log, model)
    assert [result.question.question for result in evaluation.results] == [LOCKER_QUESTION]
    assert max(request.tokens for request in model.requests) < 5_000
    assert "Only the start of 1 thread" in str(evaluation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "No profile gives the window of scripted"),
        ({"budget": BUDGET, "question_count": 0}, "question_count must be at least 1"),
        ({"budget": 9_000, "middleware": context_stack(BUDGET)}, "own budget of 2,500"),
    ],
)
def test_invalid_arguments_raise(log, model, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate_log(log, model, **options)


def test_page_shows_lost_answer_and_source_as_text(tmp_path, model, open_page):
    markup = "</pre><img/src=x/onerror=alert(1)>"
    fact = f"The {markup} code is <b>7</b>."
    log = write_checkpoints(tmp_path / "markup.sqlite", ["<i>t</i>"], fact)
    evaluation = evaluate_log(log, model, budget=100_000, middleware=[DropPlantedFact()])
    evaluation.save(tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    assert page.locator("article h3").all_text_contents() == [f"What is the {markup} code?"]
    assert page.text_content("mark") == fact
    assert "m3 (tool) of thread <i>t</i>" in page.text_content("article")
    assert page.locator("img, i, td b").count() == 0
    assert "50% (9-91)" in page.text_content("#summary")


@given(st.lists(st.sampled_from(["@@@", " user", "\n", "x"])).map("".join))
def test_message_text_cannot_imitate_header(text):
    transcript = render_transcript([HumanMessage(text, name=text)])
    assert len(re.findall(r"(?m)^@@@", transcript)) == 1


def test_interval_equals_published_wilson_values():
    # Newcombe (1998), Statistics in Medicine 17, table I.
    assert Proportion(81, 263).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert Proportion(0, 20).interval == pytest.approx((0, 0.1611), abs=1e-4)
