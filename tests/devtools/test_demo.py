"""The output of the `demo` command."""

from langchain_continuity.devtools.cli import main


def test_demo_compares_answers_within_80_by_24_terminal(capsys):
    assert main(["demo"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    before, full_history, trimmed, after = (
        line for line in lines if " yes " in line or " NO " in line
    )
    for row in (before, full_history, after):
        assert row.split()[-6:] == ["yes", "yes", "yes", "yes", "manual", "review"]
    assert "*" in full_history
    assert "*" not in trimmed + after
    assert "yes" not in trimmed
    assert trimmed.endswith("ask again")
    assert "The agent's answer: manual review" in lines
