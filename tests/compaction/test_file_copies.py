"""A compaction shows one current copy of a file, in whole blocks."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage
from support.histories import compact_after, make_exchange, make_source
from support.session import AgentSession

from langchain_continuity import context_stack

PATH = "src/auth.py"
SOURCE = make_source("step", 8)
OLD_TEXT = "return value * 3"
NEW_TEXT = "return None"


def render_copy(*exchanges, make_session=AgentSession, budget=8_000):
    """Return the heading and the text of the file's only copy after `exchanges`."""
    history = [HumanMessage("Rework it."), *[*exchange for exchange in exchanges], AIMessage("Ok.")]
    session = compact_after(history, make_session, budget, question=f"Go on with {PATH}.")
    [copy] = re.findall(rf"file: {PATH}\n(.*):\n```\n(?s:(.*?))\n```", session.last_request.text)
    return copy


def read_file(text=SOURCE, **args):
    return make_exchange("read_file", text, path=PATH, **args)


def edit_file(old=OLD_TEXT, new=NEW_TEXT, result="Edited.", **args):
    return make_exchange("edit_file", result, path=PATH, old_string=old, new_string=new, **args)


@pytest.mark.parametrize("line_format", ["{1}", "{0:6}\t{1}", "{0:6}→{1}"])
def test_edit_is_applied_to_last_read(make_session, line_format):
    lines = enumerate(SOURCE.splitlines(), 1)
    shown_text = "\n".join(line_format.format(*line) for line in lines)
    heading, text = render_copy(read_file(shown_text), edit_file(), make_session=make_session)
    assert text == SOURCE.replace(OLD_TEXT, NEW_TEXT).strip()
    assert heading == "text from m3; edits applied: m5"


@pytest.mark.parametrize(
    "edit",
    [
        edit_file(result="No.", status="error"),
        edit_file(result="Error: the file is locked"),
        edit_file(result="The user doesn't want to proceed with this edit."),
        edit_file(dry_run=True),
        make_exchange("append_file", "Appended.", path=PATH, content="import os\nimport re\n"),
        make_exchange("write_file", "Written.", path=PATH, content="import os\n", mode="a"),
        make_exchange("bash", "1 file reformatted", command="ruff format ."),
    ],
    ids=["error status", "error text", "refusal", "dry run", "append", "mode", "formatter"],
)
def test_other_call_is_named_and_not_applied(edit):
    heading, text = render_copy(read_file(), edit)
    assert text == SOURCE.strip()
    assert heading == "text from m3; other calls since: m5"


def test_rewrite_replaces_copy():
    new_source = make_source("fresh", 3)
    write = make_exchange("write_file", "Written.", path=PATH, content=new_source)
    assert render_copy(read_file(), write) == ("text from m5", new_source.strip())


def test_partial_read_does_not_duplicate_or_drop_copy():
    commit = make_exchange("bash", "Done.", command=f"git add {PATH}")
    partial_read = read_file(make_source("step", 2) + "[6 more lines]", limit=6)
    assert render_copy(read_file(), commit, partial_read)[1] == SOURCE.strip()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("notice", ["", "\n\n[Showing lines 1-18]", "\n\n... (6 more lines)"])
def test_overlapping_partial_reads_are_merged(order, notice):
    lines = SOURCE.strip().split("\n")
    reads = [
        read_file("\n".join(lines[:17]) + notice, limit=17),
        read_file("\n".join(lines[6:]), offset=7),
    ]
    _, text = render_copy(*(reads[index] for index in order))
    assert text == SOURCE.strip()


def test_truncation_notice_becomes_gap_mark():
    _, text = render_copy(read_file(f"{SOURCE}... (700 more lines not shown)"))
    assert text == f"{SOURCE.strip()}\n…"


def test_partial_copy_retains_indentation_of_first_line():
    excerpt = "        verify(token)\n        return True"
    assert render_copy(read_file(excerpt, offset=9))[1] == excerpt


def test_edits_before_and_after_a_new_read_share_one_log_line():
    history = [
        HumanMessage("Rework it."),
        *edit_file(),
        *edit_file("value * 4", "4"),
        *read_file(),
        *edit_file("value * 5", "5"),
        AIMessage("Ok."),
    ]
    assert f"m3, m5, m9: edit_file(path={PATH}" in compact_after(history).last_request.text


@pytest.mark.parametrize("last_line", ["[defaults]", "[1, 2, 3]", "(defn f [lines] (take 1 x))"])
def test_last_line_of_file_is_not_taken_for_notice(last_line):
    source = SOURCE + last_line
    assert render_copy(read_file(source))[1] == source


def test_new_text_of_edit_survives_replacement_of_copy():
    new_text = "return connect(host='db-primary-7')  # " + "Fail over by hand. " * 6
    history = [
        HumanMessage("Rework it."),
        *read_file(),
        *edit_file(new=new_text),
        *make_exchange("bash", "Done.", command=f"sed -i 1,3d {PATH}"),
        *read_file("def other():\n    pass", offset=40),
        AIMessage("Ok."),
    ]
    session = AgentSession(context_stack(8_000))
    session.run_turn([*history, "So?"])
    session.run_until_compacted()
    text = session.last_request.text
    assert f"edit_file(path={PATH}, earlier_new_text={new_text}" in text


def test_edit_across_end_of_partial_read_leaves_no_old_line():
    partial_read = read_file("import os\n\ndef check(token):\n    verify(token)", limit=4)
    edit = edit_file("    verify(token)\n    return True", "    return validate(token)")
    _, text = render_copy(partial_read, edit)
    assert "verify" not in text
    assert "return validate(token)" in text


def test_large_file_is_retained_in_whole_functions():
    source = "\n".join(
        f"def task_{number}():\n    begin_{number}()\n\n    end_{number}()\n"
        for number in range(400)
    )
    _, text = render_copy(read_file(source), budget=4_000)
    assert not re.search(r".…|….", text)
    blocks = [block.strip("…\n") for block in re.split(r"(?=def )", text)]
    assert 5 < len(blocks) < 400
    assert [block for block in blocks if block and f"{block}\n" not in source] == []
    assert text.count("def ") == text.count("begin_") == text.count("end_")


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 7), st.text("ab \n", max_size=12)), max_size=6))
def test_copy_equals_file_after_any_exact_edits(edits):
    current_text = SOURCE
    exchanges = [read_file()]
    for function_number, inserted_text in edits:
        old_text = f"def step_{function_number}(value):"
        new_text = f"{old_text}#{inserted_text}#"
        current_text = current_text.replace(old_text, new_text)
        exchanges.append(edit_file(old_text, new_text))
    assert render_copy(*exchanges)[1] == current_text.strip()


def test_reason_for_refused_edit_is_retained():
    reason = "The user doesn't want this edit. They said: " + "keep the old login for now. " * 12
    history = [
        HumanMessage("Rework it."),
        *read_file(),
        *edit_file(result=reason),
        AIMessage("Ok."),
    ]
    assert reason.strip() in compact_after(history).last_request.text
