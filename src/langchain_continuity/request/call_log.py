"""The entries that the middlewares add to the report of a model call."""

from dataclasses import dataclass, field

from langchain_continuity.reports.auxiliary_usage import AuxiliaryUsage
from langchain_continuity.reports.report import ReportItem


@dataclass
class CallLog:
    """What the middlewares contribute to the report of a call."""

    events: list[str] = field(default_factory=list)
    excluded: list[ReportItem] = field(default_factory=list)
    compacted: bool = False
    transcript_tokens: int = 0
    """The token count of the whole transcript. Set when the report is built."""
    prefix_break_cause: str = ""
    """Why messages that an earlier request held have changed."""
    added_tools: list[str] = field(default_factory=list)
    """The names of tools that a message adds, and that are therefore not in `request.tools`."""
    auxiliary_usage: AuxiliaryUsage = field(default_factory=AuxiliaryUsage)

    def record_exclusion(self, ref: str, section: str, reason: str) -> None:
        """Report that `ref` was omitted from `section` for `reason`."""
        self.excluded.append(ReportItem(ref=ref, section=section, status="excluded", reason=reason))
