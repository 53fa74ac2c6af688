"""Keeps the roles of a request in an order that every provider accepts."""

from collections.abc import Iterator
from itertools import takewhile

from langchain_core.messages import AIMessage

from langchain_continuity.messages.parsed_message import parse_message
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.records import PACKET_SECTION
from langchain_continuity.request.request_message import RequestMessage, create_user_message
from langchain_continuity.text import markup

_TURN_ENDING_ROLES = ("assistant", "system")


class MessageSequence:
    """A list of request messages that inserts placeholders where turns would not alternate.

    A user turn is a run of messages whose role is neither assistant nor system.

    Args:
        places_system_before_user: Whether a later system message precedes the next user message.
            Otherwise it ends the user turn.
    """

    def __init__(self, *, places_system_before_user: bool) -> None:
        self.messages: list[RequestMessage] = []
        self.is_holding = False
        """While true, added messages are held back until `release_held_messages`."""
        self._held_messages: list[RequestMessage] = []
        self._places_system_before_user = places_system_before_user
        self._queued_system_messages: list[RequestMessage] = []

    def add_to_user_turn(self, message: RequestMessage) -> None:
        """Append `message`. A packet gets a turn of its own, between assistant placeholders."""
        if not self.is_holding and self._has_open_user_turn():
            previous = self.messages[-1]
            follows_packet = _is_injected_packet(previous) or previous.parsed.role == "packet"
            is_packet_after_transcript = _is_injected_packet(message) and any(
                earlier.message_index >= 0 for earlier in self._iter_user_turn_reversed()
            )
            if follows_packet or is_packet_after_transcript:
                self._add_assistant_placeholder(PACKET_SECTION)
        self.append_message(message)

    def append_message(self, message: RequestMessage) -> None:
        """Append `message`, which is on the user's side, without separating it from a packet."""
        if self.is_holding:
            self._held_messages.append(message)
            return
        if self._places_system_before_user and self._queued_system_messages:
            if all(earlier.parsed.role == "system" for earlier in self.messages):
                # Directly after the system prompt, they would become part of it.
                self.messages.append(create_user_message(markup.USER_PLACEHOLDER, "history"))
                self._add_assistant_placeholder("history")
            self._flush_system_messages()
        self.messages.append(message)

    def release_held_messages(self) -> None:
        """Stop holding, and append the messages that were held back."""
        self.is_holding = False
        for message in self._held_messages:
            self.append_message(message)
        self._held_messages.clear()

    def queue_system_message(self, message: RequestMessage) -> None:
        """Hold `message` until the position at which the provider accepts it."""
        self._queued_system_messages.append(message)

    def end_user_turn(self) -> None:
        """Prepare for an assistant message: fill an empty user turn, then flush the queue."""
        if not self._has_open_user_turn():
            self.append_message(create_user_message(markup.USER_PLACEHOLDER, "history"))
        if self._queued_system_messages:
            self._flush_system_messages()

    def _flush_system_messages(self) -> None:
        self.messages += self._queued_system_messages
        self._queued_system_messages.clear()

    def restore_assistant_turn(self, transcript: Transcript, next_index: int) -> None:
        """Append an assistant placeholder if the assistant turn before `next_index` is missing.

        It is missing if it was blank or compacted, or if the last tool call was interrupted.
        """
        if self.is_holding or not self._has_open_user_turn():
            return
        for earlier in self._iter_user_turn_reversed():
            if earlier.message_index >= 0:
                last_assistant_index = transcript.find_last_index("assistant", before=next_index)
                if last_assistant_index >= earlier.message_index:
                    self._add_assistant_placeholder("history")
                return
            if earlier.parsed.role == "tool":  # The placeholder for a missing result.
                self._add_assistant_placeholder("history")
                return

    def _add_assistant_placeholder(self, section: str) -> None:
        message = AIMessage(markup.ASSISTANT_PLACEHOLDER)
        self.messages.append(RequestMessage(message, parse_message(message), section))

    def _has_open_user_turn(self) -> bool:
        return bool(self.messages) and self.messages[-1].parsed.role not in _TURN_ENDING_ROLES

    def _iter_user_turn_reversed(self) -> Iterator[RequestMessage]:
        return takewhile(_is_in_user_turn, reversed(self.messages))


def _is_in_user_turn(message: RequestMessage) -> bool:
    return message.parsed.role not in _TURN_ENDING_ROLES


def _is_injected_packet(message: RequestMessage) -> bool:
    return message.injection is not None and message.section == PACKET_SECTION
