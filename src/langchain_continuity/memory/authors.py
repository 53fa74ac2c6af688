"""Tracks which user wrote each user message, for a thread that several users share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.call import Call
from langchain_continuity.state.record_store import Record, RecordStore
from langchain_continuity.state.scope import get_scope
from langchain_continuity.state.thread import ThreadRecord
from langchain_continuity.text.serialization import compute_digest

_MAX_MESSAGE_IDS = 100
"""The most messages that are attributed to each user. An older one counts as another user's."""
_UNKNOWN_USER_KEY = "unknown"


class ThreadUser(Record):
    """A user whose context has run the thread. `key` is the result of `identify_user`."""

    family = "thread_user"

    message_ids: tuple[str, ...] = ()
    """The user's latest messages. Empty while the thread has no other user."""


class UserTexts(NamedTuple):
    """The texts of a thread's user messages, by author."""

    own: list[str]
    from_others: list[str]
    latest: str
    """The last user message if the current user wrote it, else an empty string."""


def identify_user(namespace_labels: Sequence[str] | None, context: Any) -> str:
    """Return a digest of the scope in `context` and of the labels of its memory namespace."""
    return compute_digest([namespace_labels, get_scope(context)])


def record_author(call: Call, user_key: str) -> None:
    """Record that `user_key` runs the thread, and wrote the last user message if that is new."""
    record_store = call.ledger
    transcript = call.transcript
    users = {user.key: user for user in record_store.all(ThreadUser)}
    thread = record_store.get(ThreadRecord)
    if not users and thread and thread.scope != get_scope(call.context):
        # Another user ran the thread before it had these records.
        users[_UNKNOWN_USER_KEY] = ThreadUser(key=_UNKNOWN_USER_KEY)
    if users.keys() <= {user_key}:
        record_store.put(ThreadUser(key=user_key))
        return

    is_new_message = transcript.last_user_index > transcript.find_last_index("assistant")
    if len(users) == 1:
        # The thread becomes shared, so its first user's messages have to be listed.
        [first_user] = users.values()
        stop = transcript.find_last_index("assistant") + 1
        indexes = transcript.find_indexes("user", stop=stop)
        record_store.put(_add_messages(first_user, transcript, indexes))
    user = users.get(user_key) or ThreadUser(key=user_key)
    new_indexes = [transcript.last_user_index] if is_new_message else []
    record_store.put(_add_messages(user, transcript, new_indexes))


def split_user_texts(transcript: Transcript, record_store: RecordStore, user_key: str) -> UserTexts:
    """Return the user messages that `user_key` wrote, and those of other users.

    A message is another user's if it arrived with another context, or if its `name` differs from
    that of the last user message. A message whose author is unknown is in neither list.
    """
    users = {user.key: user for user in record_store.all(ThreadUser)}
    is_shared = bool(users.keys() - {user_key})
    own_ids = users[user_key].message_ids if user_key in users else ()
    indexes = transcript.find_indexes("user")
    current_name = transcript.messages[indexes[-1]].name if indexes else None

    # A subagent may inherit the messages before its task without the records of their authors.
    task_index = transcript.find_last_index("task")
    own_texts = {}
    other_texts = []
    for index in indexes:
        message = transcript.parsed_messages[index]
        name = transcript.messages[index].name
        has_other_name = name and name != current_name
        if has_other_name or (is_shared and message.id not in own_ids):
            other_texts.append(message.text)
        elif index > task_index and (name or not _is_followed_by_user(transcript, index)):
            own_texts[index] = message.text
    latest_text = own_texts.get(transcript.last_user_index, "")
    return UserTexts(list(own_texts.values()), other_texts, latest_text)


def _is_followed_by_user(transcript: Transcript, message_index: int) -> bool:
    """Such a message may come from a run that failed before its author could be recorded."""
    following = transcript.parsed_messages[message_index + 1 : message_index + 2]
    return any(message.role == "user" for message in following)


def _add_messages(user: ThreadUser, transcript: Transcript, indexes: Sequence[int]) -> ThreadUser:
    new_ids = filter(None, (transcript.parsed_messages[index].id for index in indexes))
    message_ids = tuple(dict.fromkeys((*user.message_ids, *new_ids)))
    return ThreadUser(key=user.key, message_ids=message_ids[-_MAX_MESSAGE_IDS:])
