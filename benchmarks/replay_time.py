"""Measures the seconds that a command takes on one run of a given length, excluding start-up.

The run is either generated in one of the styles, or built by cycling through the runs of a log.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
from itertools import chain, cycle
from pathlib import Path

from langchain_core.messages import convert_to_openai_messages
from threads import STYLES, generate_run

from langchain_continuity import clear_caches
from langchain_continuity.devtools import cli
from langchain_continuity.devtools.logs.loader import read_runs

COMMAND_OPTIONS = {"replay": ["--budget", "32000"], "tune": ["--model", "gpt-4o"]}


def build_log(source, call_count):
    """Return a JSON log of one run with `call_count` model calls. `source` is a style or a path."""
    if source in STYLES:
        runs = [generate_run(source, 1_500 * call_count)]
    else:
        runs = read_runs(Path(source))
    messages = []
    remaining_calls = call_count
    for message in chain.from_iterable(run.messages for run in cycle(runs)):
        messages.append(message)
        if message.type == "ai":
            remaining_calls -= 1
        if remaining_calls == 0:
            break
    return {
        "messages": convert_to_openai_messages(messages),
        "system": runs[0].system,
        "tools": runs[0].tools,
    }


def get_cpu_seconds(times):
    """Return the CPU time in `times`, a result of `os.times`, including child processes."""
    return times.user + times.system + times.children_user + times.children_system


def time_command(command, log):
    """Run `command` on `log`, and return the wall seconds and the CPU seconds."""
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        log_path = Path(directory, "run.json")
        log_path.write_text(json.dumps(log))
        clear_caches()
        start_times = os.times()
        exit_status = cli.main([command, str(log_path), *COMMAND_OPTIONS[command]])
        end_times = os.times()
    assert exit_status == 0
    wall_seconds = end_times.elapsed - start_times.elapsed
    return wall_seconds, get_cpu_seconds(end_times) - get_cpu_seconds(start_times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=COMMAND_OPTIONS)
    parser.add_argument("calls", nargs="+", type=int)
    parser.add_argument("--runs", nargs="+", default=STYLES, help="styles, or paths of logs")
    args = parser.parse_args()
    for source in args.runs:
        for call_count in args.calls:
            wall_seconds, cpu_seconds = time_command(args.command, build_log(source, call_count))
            print(
                f"{Path(source).name:22}{call_count:>7,} calls "
                f"{wall_seconds:7.1f} s, {cpu_seconds:7.1f} s of CPU",
                flush=True,
            )


if __name__ == "__main__":
    main()
