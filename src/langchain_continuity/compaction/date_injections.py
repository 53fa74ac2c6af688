"""Tells the model today's date, and those of verbatim messages, once a thread spans days."""

import datetime
from collections.abc import Iterator

from langchain_continuity.messages.parsed_message import get_attached_data
from langchain_continuity.request.call import Call
from langchain_continuity.request.records import ContextInjection, CutoffRecord
from langchain_continuity.state.arrival_dates import get_arrival_dates, record_arrival
from langchain_continuity.state.record_store import CompactionEvent, compute_prefix_checksum
from langchain_continuity.text.markup import wrap_in_reserved_tag

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


class DateInjection(ContextInjection):
    """The date of the messages that follow it."""

    family = "date_note"
    section = "dates"

    date: datetime.date | None = None

    def after_compaction(self, compaction: CompactionEvent) -> None:
        return None


def format_date(date: datetime.date) -> str:
    """Return `date` in ISO 8601 after its weekday, which a model cannot compute reliably."""
    return f"{_WEEKDAYS[date.weekday()]} {date.isoformat()}"


def inject_dates(call: Call, *, is_compacting: bool = False) -> None:
    """Inject a date wherever it changes, if a compacted or handed-off thread spans days.

    Args:
        call: The model call.
        is_compacting: Whether the prompt cache is lost anyway. Otherwise only the messages after
            the last answer get a date, so that the request keeps its prefix.
    """
    transcript = call.transcript
    today = call.clock().date()
    record_arrival(call.ledger, transcript, today)
    injections = call.ledger.all(DateInjection)
    latest = max(injections, key=lambda injection: injection.message_index, default=None)
    if (latest and latest.date == today) or not _spans_days(call, today):
        return

    dates = get_arrival_dates(call.ledger)
    cutoff = call.ledger.get(CutoffRecord)
    if cutoff and is_compacting:
        start = cutoff.cutoff_index
        indexes = [cutoff.last_user_index] if cutoff.last_user_index >= 0 else []
    else:
        start = max(transcript.find_last_index("assistant") + 1, transcript.preamble_count)
        start = max(start, call.cutoff_index, call.sent_count)
        indexes = []
    indexes += [
        index
        for index in range(start, transcript.persisted_count)
        if not transcript.parsed_messages[index].tool_call
    ]
    dates_by_index = {index: dates.get_date(transcript, index) for index in indexes}
    dates_by_index[max(transcript.persisted_count, call.cutoff_index)] = today

    current_date = latest.date if latest else None
    is_first = is_compacting
    for index, date in dates_by_index.items():
        if date == current_date and not is_first:
            continue
        sentences = [_describe_date(date, today)]
        if not is_compacting and start > transcript.preamble_count:
            previous_date = dates.get_date(transcript, index - 1)
            if previous_date and previous_date not in (current_date, date):
                is_only_date = previous_date == dates.get_date(
                    transcript, transcript.preamble_count
                )
                subject = "All messages above are" if is_only_date else "The previous message is"
                sentences.append(f"{subject} from {format_date(previous_date)}.")
        injection = DateInjection(
            key=str(index),
            prefix_checksum=compute_prefix_checksum(transcript),
            message_index=index,
            text=wrap_in_reserved_tag(" ".join(sentences)),
            date=date,
        )
        call.ledger.put(injection)
        current_date = date
        is_first = False


def _describe_date(date: datetime.date | None, today: datetime.date) -> str:
    if date is None:
        return "The date of the next messages is unknown."
    subject = "Today is" if date == today else "The next messages are from"
    return f"{subject} {format_date(date)}."


def _spans_days(call: Call, today: datetime.date) -> bool:
    """Return whether the request has a packet, and the thread has a date other than `today`."""
    handoff_dates = set(_iter_handoff_dates(call))
    if not (handoff_dates or call.cutoff_index):
        return False
    thread_dates = (date for _, _, date in get_arrival_dates(call.ledger).days)
    return bool(handoff_dates - {today.isoformat()}) or any(date != today for date in thread_dates)


def _iter_handoff_dates(call: Call) -> Iterator[str]:
    transcript = call.transcript
    for index in range(transcript.preamble_count):
        if transcript.parsed_messages[index].role == "packet":
            lines = get_attached_data(transcript.messages[index])["packet"].get("lines", ())
            yield from (line["date"] for line in lines if line.get("date"))
