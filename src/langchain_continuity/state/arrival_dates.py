"""The date on which each message of a thread arrived."""

from bisect import bisect_right
from copy import replace
from datetime import date
from operator import itemgetter

from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.state.record_store import Record, RecordStore


class ArrivalDates(Record):
    """One entry for each day of the thread. Ref numbers stay valid when messages are removed."""

    family = "arrival_dates"

    days: tuple[tuple[int, int, date], ...] = ()
    """The first and the last ref number that arrived on a date, in ascending order."""

    def get_date(self, transcript: Transcript, message_index: int) -> date | None:
        """Return the date of the message at `message_index`, or None if none was recorded."""
        if not self.days:
            return None
        ref_number = transcript.get_ref_number(message_index)
        if transcript.numbering:
            ref_number = transcript.numbering.find_first_number(ref_number)
        day_index = bisect_right(self.days, ref_number, key=itemgetter(0)) - 1
        _, last_number, arrival_date = self.days[day_index]
        return arrival_date if day_index >= 0 and ref_number <= last_number else None


def get_arrival_dates(records: RecordStore) -> ArrivalDates:
    return records.get(ArrivalDates) or ArrivalDates()


def record_arrival(records: RecordStore, transcript: Transcript, today: date) -> None:
    """Assign `today` to the messages that are new in this model call, and to its answer."""
    dates = get_arrival_dates(records)
    days = list(dates.days)
    next_number = transcript.next_ref_number
    if days and days[-1][2] == today:
        if days[-1][1] < next_number:
            days[-1] = (days[-1][0], next_number, today)
            records.put(replace(dates, days=tuple(days)))
        return

    answer_index = transcript.find_last_index("assistant")
    start = max(answer_index + 1, transcript.preamble_count)
    if not days:
        # Whatever precedes the current turn was imported, or is older than this record.
        start = max(start, transcript.last_user_index)
    elif transcript.last_user_index > answer_index >= 0:
        # The previous turn may have ended with tool results, which no model call has seen.
        start = max(transcript.iter_result_indexes(answer_index), default=answer_index) + 1
        first_number, last_number, previous_date = days[-1]
        if dates.get_date(transcript, answer_index) == previous_date:
            last_number = max(last_number, transcript.get_ref_number(start - 1))
            days[-1] = (first_number, last_number, previous_date)
    has_new_messages = start < transcript.persisted_count
    first_number = transcript.get_ref_number(start) if has_new_messages else next_number
    if days:
        first_number = max(first_number, days[-1][1] + 1)
    if first_number <= next_number:
        days.append((first_number, next_number, today))
    records.put(replace(dates, days=tuple(days)))
