"""The `tune` command, and the options that configure the replayed agent."""

import sys

import pytest
from langchain.agents import create_agent
from support.builders import FILLER
from support.logs import encode_json, run_cli, run_cli_json

from langchain_continuity import context_stack
from langchain_continuity.devtools.input_cost import ContextMiss, ReplayTotals
from langchain_continuity.devtools.recommendation import Trial, recommend_setting
from langchain_continuity.devtools.tune import choose_budgets, plan_follow_up_trials
from langchain_continuity.testing import ScriptedChatModel


@pytest.fixture
def write_log(tmp_path):
    def write_file(step_count, size=40):
        messages = [{"role": "user", "content": "Read the reports."}]
        for n in range(step_count):
            call = {"id": f"c{n}", "name": "read", "args": {"page": n}}
            messages += [
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": f"c{n}", "content": f"Page {n}. {FILLER * size}"},
            ]
        messages.append({"role": "assistant", "content": "All read."})
        path = tmp_path / "log.json"
        path.write_bytes(encode_json(messages))
        return path

    return write_file


@pytest.fixture
def write_user_module(tmp_path, monkeypatch):
    """Yield a function that writes `my_agent.py` into the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    imports = "from langchain_continuity import *\nfrom langchain.agents.middleware import *\n"
    yield lambda code: (tmp_path / "my_agent.py").write_text(imports + code)
    sys.modules.pop("my_agent", None)


def test_tune_sweeps_budget_and_fidelity_and_prints_runnable_code(write_log):
    path = write_log(40)
    result = run_cli_json("tune", path)
    stack_trials = [trial for trial in result["trials"] if trial["name"] == "context_stack"]
    names = {"no middleware", "SummarizationMiddleware", "ContextEditingMiddleware"}
    assert {trial["name"] for trial in result["trials"]} == {"context_stack", *names}
    assert len({trial["budget"] for trial in stack_trials}) == 3
    assert {0, 0.5, 1} < {trial["fidelity"] for trial in stack_trials}
    [best] = (trial for trial in stack_trials if trial["recommended"])
    assert round(best["bill"], 2) == round(min(trial["bill"] for trial in stack_trials), 2) < 0.9
    options = eval(f"dict({result['code']})", {"context_stack": context_stack})
    assert create_agent(ScriptedChatModel(), **options).invoke({"messages": ["Hi"]})
    settings = ("--budget", best["budget"], "--fidelity", best["fidelity"])
    assert run_cli_json("replay", path, *settings)["managed"]["cost"] == best["cost"]


@pytest.mark.slow
def test_parallel_jobs_match_single_job(write_log):
    options = ("tune", write_log(12), "--budget", 4_000, "--jobs")
    status, output = run_cli(*options, 1)
    assert status == 0
    assert output.splitlines()[-1].startswith("    middleware=context_stack(")
    assert run_cli(*options, 2) == (0, output)


def test_tune_reports_when_no_setting_saves_cost(write_log):
    result = run_cli_json("tune", write_log(2, size=1))
    assert result["code"] is None
    assert result["advice"].startswith("The library would gain nothing")
    assert not any(trial["recommended"] for trial in result["trials"])


def test_tune_writes_plot_to_html_page(write_log, tmp_path):
    result = run_cli_json(
        "tune", write_log(12), "--budget", 4_000, "--html", tmp_path / "tune.html"
    )
    page = (tmp_path / "tune.html").read_text(encoding="utf-8")
    assert result["code"] in page
    assert "SummarizationMiddleware" in page


def make_trial(name="context_stack", budget=8_000, *, cost, miss_count=0, **totals_fields):
    misses = [ContextMiss("t", n, []) for n in range(miss_count)]
    totals = ReplayTotals(100, cost=cost, unmanaged_cost=1, context_misses=misses, **totals_fields)
    return Trial(name, budget, 0.5, totals)


FITS = make_trial(cost=1)
OVERFLOWS = make_trial(cost=1, over_budget=9)
RECOMMENDATION_CASES = {
    "has 60% of the bill": (
        FITS,
        [make_trial(cost=0.3, miss_count=2), make_trial(cost=0.6, miss_count=1)],
        [],
        1,
    ),
    "has 70% of the bill": (FITS, [make_trial(cost=0.2, refused=1), make_trial(cost=0.7)], [], 1),
    "raise --max-short": (
        FITS,
        [make_trial(cost=0.3, miss_count=2), make_trial(cost=0.98)],
        [],
        None,
    ),
    "9 calls would not fit": (OVERFLOWS, [make_trial(cost=1.2)], [], 0),
    "came closest": (
        OVERFLOWS,
        [make_trial(cost=0.3, miss_count=9), make_trial(cost=0.8, miss_count=4)],
        [],
        1,
    ),
    "gains nothing over Peer": (FITS, [make_trial(cost=0.7)], [make_trial("Peer", cost=0.6)], 0),
    "No call fits": (
        OVERFLOWS,
        [Trial("context_stack", 9, 0.5, ReplayTotals(refused=5))],
        [],
        None,
    ),
}


@pytest.mark.parametrize("expected_text", RECOMMENDATION_CASES)
def test_recommendation_is_cheapest_setting_within_miss_limit(expected_text):
    unmanaged, stack_trials, baseline_trials, expected_index = RECOMMENDATION_CASES[expected_text]
    recommendation = recommend_setting(unmanaged, stack_trials, baseline_trials, 0.01)
    assert expected_text in recommendation.text
    assert recommendation.best is (None if expected_index is None else stack_trials[expected_index])


def test_recommendation_warns_when_no_trial_has_context_miss():
    warning = "cannot show what a cheap one loses"
    stack_trials = [make_trial(cost=0.3)]
    assert (
        warning in recommend_setting(FITS, stack_trials, [make_trial("Peer", cost=1.2)], 0.01).text
    )
    assert (
        warning
        not in recommend_setting(
            FITS, stack_trials, [make_trial("Peer", cost=1.2, miss_count=3)], 0.01
        ).text
    )


def test_baseline_over_budget_is_excluded_from_comparison():
    baseline = make_trial("Peer", cost=0.1, peak=9_000)
    assert "Peer" not in recommend_setting(OVERFLOWS, [make_trial(cost=0.7)], [baseline], 0.01).text


def test_cheap_budget_with_too_many_misses_is_retried_at_higher_fidelity():
    trials = [
        make_trial(budget=budget, cost=cost, miss_count=misses)
        for budget, cost, misses in ((1, 0.7, 7), (2, 0.8, 2), (3, 1, 0))
    ]
    plan = [
        (follow_up.budget, follow_up.fidelity) for follow_up in plan_follow_up_trials(trials, 0.01)
    ]
    assert plan == [(3, 0.25), (2, 0.75), (2, 1)]


def test_candidate_budgets_fit_runs_and_context_window():
    assert choose_budgets(55_000, 1_000, None) == [16_000, 32_000, 64_000]
    assert choose_budgets(900_000, 1_000, 184_000) == [32_000, 128_000, 184_000]
    assert choose_budgets(30_000, 7_000, 184_000) == [16_000, 184_000]


@pytest.mark.parametrize("model", ["gpt-4o", "openai:gpt-4o"])
def test_model_option_sets_budget_and_prices(write_log, model, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    path = write_log(6)
    result = run_cli_json("replay", path, "--model", model)
    assert result["budget"] == 128_000 - 16_384
    assert "a cache read is 0.5 and a write 1," in " ".join(result["notes"])
    default_priced = run_cli_json("replay", path, "--budget", result["budget"])
    assert result["without"]["cost"] > default_priced["without"]["cost"]
    assert run_cli_json("replay", path, "--model", model, "--budget", 9_000)["budget"] == 9_000


def test_unknown_model_requires_budget(write_log):
    status, error = run_cli("replay", write_log(1), "--model", "openai:gpt-nine")
    assert status == 1
    assert "no profile gives the window of openai:gpt-nine" in error
    assert run_cli("replay", write_log(1), "--model", "ollama:mine", "--budget", 4_000)[0] == 0
    assert "needs --budget, --model or --stack" in run_cli("replay", write_log(1))[1]


@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("stack = context_stack(4_000)", ()),
        ("stack = context_stack(Budget(window=5_000, reserve_output=1_000))", ()),
        ("stack = context_stack()", ("--budget", 4_000)),
        ("def stack(budget): return context_stack(budget)", ("--budget", 4_000)),
    ],
)
def test_stack_is_loaded_from_user_module(write_log, write_user_module, code, options):
    write_user_module(code)
    result = run_cli_json("replay", write_log(12), "--stack", "my_agent:stack", *options)
    assert result["managed"] == run_cli_json("replay", write_log(12), "--budget", 4_000)["managed"]


def test_third_party_stack_is_replayed_with_its_context(write_log, write_user_module):
    write_user_module(
        "@wrap_model_call\n"
        "def stack(request, handler):\n"
        "    kept = request.messages[-request.runtime.context['keep']:]\n"
        "    return handler(request.override(messages=kept))\n"
        "context = {'keep': 2}"
    )
    options = ("--stack", "my_agent:stack", "--context", "my_agent:context", "--budget", 4_000)
    unmanaged, *trials = run_cli_json("tune", write_log(12), *options)["trials"]
    [user_trial] = (trial for trial in trials if trial["name"] == "your stack")
    assert user_trial["calls"] == 13
    assert user_trial["peak"] < unmanaged["peak"] / 10


def test_stack_is_billed_at_its_configured_prices(write_log, write_user_module):
    write_user_module("stack = context_stack(8_000, prices=CachePrices(read=1, write=1))")
    unmanaged = run_cli_json("replay", write_log(6), "--stack", "my_agent:stack")["without"]
    assert unmanaged["cost"] == unmanaged["tokens"]


INVALID_STACKS = {
    "expected module:name": ("", "my_agent"),
    "No module named 'absent'": ("", "absent:stack"),
    "has no attribute 'stack'": ("", "my_agent:stack"),
    "KeyError: 'API_KEY'": ("{}['API_KEY']", "my_agent:stack"),
    "expected a list of middlewares": ("stack = 7", "my_agent:stack"),
    "has its own budget of 9,000": ("stack = context_stack(9_000)", "my_agent:stack"),
    "stopped 'log.json' at call 2": (
        "stack = ModelCallLimitMiddleware(run_limit=1)",
        "my_agent:stack",
    ),
}


@pytest.mark.parametrize("expected_text", INVALID_STACKS)
def test_invalid_stack_error_is_one_line(write_log, write_user_module, expected_text):
    code, name = INVALID_STACKS[expected_text]
    write_user_module(code)
    status, output = run_cli("replay", write_log(3), "--stack", name, "--budget", 4_000)
    assert status == 1
    assert output.count("\n") == 1
    assert expected_text in output
