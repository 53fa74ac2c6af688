"""Groups reports by conversation, and gives each conversation a unique name."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from langchain_continuity.reports.report import ContextReport


@dataclass
class Thread:
    """The reports of one conversation. Each subagent invocation is a separate conversation."""

    name: str
    subagent: bool
    parent: tuple[str, int] | None
    """For a subagent, the name of the thread that started it and that thread's call count then."""
    reports: list[ContextReport] = field(default_factory=list)


def group_reports_by_thread(reports: Iterable[ContextReport]) -> list[Thread]:
    """Return the threads in order of their first report, so appending reports changes no name."""
    threads: dict[Hashable, Thread] = {}
    latest_by_thread_id: dict[str, Thread] = {}
    name_registry = _NameRegistry()
    for report in reports:
        thread_id = report.thread_id
        conversation_id = report.conversation if report.parents or thread_id is None else ""
        key = (thread_id, *report.parents, conversation_id)
        is_subagent = "tools" in report.parents
        if key not in threads:
            parent = None
            # Runs with no `thread_id` may be concurrent, so their parent cannot be determined.
            if is_subagent and thread_id is not None:
                parent = latest_by_thread_id.get(thread_id)
            label = _get_agent_label(report, is_subagent, parent)
            name = name_registry.register_name(thread_id, label)
            parent_call = (parent.name, len(parent.reports)) if parent else None
            threads[key] = Thread(name, is_subagent, parent_call)
        threads[key].reports.append(report)
        if not is_subagent and thread_id is not None:
            latest_by_thread_id[thread_id] = threads[key]
    return list(threads.values())


def _get_agent_label(report: ContextReport, is_subagent: bool, parent: Thread | None) -> str:
    """Return the part of a thread's name that follows its `thread_id`."""
    agent_name = report.agent
    if parent and agent_name in ("", parent.reports[-1].agent):
        # An unnamed agent inherits its parent's name. The tool that invoked it is more specific.
        tool_names = set(parent.reports[-1].tool_calls)
        agent_name = tool_names.pop() if len(tool_names) == 1 else ""
    if is_subagent:
        return f"subagent {agent_name}".strip()
    if report.parents:
        return agent_name or report.parents[-1]
    if report.thread_id is None:
        return agent_name or "run"
    return ""


class _NameRegistry:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._suffix_counts: Counter[str] = Counter()

    def register_name(self, thread_id: str | None, label: str) -> str:
        """Return a unique name for `thread_id` and `label`.

        Without a `thread_id`, names are numbered from 1. With one, duplicates are numbered from 2.
        """
        base_name = " / ".join(filter(None, [thread_id, label]))
        name = "" if thread_id is None else base_name
        suffix_offset = 0 if thread_id is None else 1
        while not name or name in self._names:
            self._suffix_counts[base_name] += 1
            name = f"{base_name} {self._suffix_counts[base_name] + suffix_offset}".strip()
        self._names.add(name)
        return name
