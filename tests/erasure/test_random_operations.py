"""After any sequence of operations, an erased secret is in no request and not in the state."""

import json
import re
from uuid import uuid4

from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage
from support.assertions import assert_valid_request
from support.builders import FILLER, make_tool, make_tool_call_message
from support.erasure import (
    SECRET,
    SECRET_SENTENCE,
    assert_not_in_state,
    erase,
    get_messages,
    make_echo_subagent,
    remove,
)
from support.session import AgentSession

from langchain_continuity import (
    DeltaState,
    FactConsolidationMiddleware,
    HandoffMiddleware,
    context_stack,
    context_update,
    copy_thread,
    read_packet,
)
from langchain_continuity.testing import ScriptedChatModel


def summarize(request):
    """Return a summary that repeats the secret if the prompt has it."""
    match = re.search(rf"(m\d+) user[^\n]*{SECRET}", request.text)
    return f"facts:\n- {SECRET_SENTENCE} [{match[1]}]" if match else "facts:"


class SecretThread:
    """A thread with a secret in a user message or in a tool's call and result."""

    def __init__(self, is_in_tool_call, **options):
        facts = FactConsolidationMiddleware(from_tools={"check": {"check of {ssn}": "ssn"}})
        stack = context_stack(
            3_000,
            model=ScriptedChatModel(default=summarize),
            use=[facts, HandoffMiddleware(agents=[make_echo_subagent()])],
        )
        tool = make_tool("check", lambda ssn: json.dumps({"ssn": ssn, "note": SECRET_SENTENCE}))
        self.session = AgentSession(stack, [tool], **options)
        self.session.run_turn("Hello.")
        if is_in_tool_call:
            self.session.run_turn("Check.", make_tool_call_message(("check", {"ssn": SECRET})))
        else:
            self.session.run_turn([HumanMessage(SECRET_SENTENCE)])
        self.secret_id = get_messages(self.session)[-2].id
        self.secret_ref = f"m{len(get_messages(self.session)) - 1}"
        self.known_text = SECRET
        """What the scripted model may quote: nothing, once the secret is erased."""
        self.checkpoint_configs = [self.session.state.config]

    def chat(self, _):
        self.session.run_turn("How was the day?", FILLER * 40)

    def compact(self, _):
        self.session.run_turn("Thanks.", **context_update(compact=True))

    def recall(self, choice):
        requests = [
            {"ref": self.secret_ref},
            {"ref": f"m{choice + 1}"},
            {"ref": "m1-m30"},
            {"ref": "facts"},
            {"query": "social security number"},
        ]
        self.session.call_tool("recall", **requests[choice % len(requests)])

    def hand_off(self, _):
        self.session.call_tool("echo", task="Repeat.")

    def note_fact(self, choice):
        quote = self.known_text if choice % 2 else ""
        self.session.call_tool("note_fact", key="ssn", value=self.known_text, quote=quote)

    def fork(self, choice):
        config = self.checkpoint_configs[choice % len(self.checkpoint_configs)]
        self.session.agent.update_state(config, None, as_node="model")
        self.session.run_turn("Again.")

    def copy(self, _):
        old_config = self.session.config
        self.session.thread_id = uuid4().hex
        copy_thread(self.session.agent, old_config, self.session.config)
        self.checkpoint_configs.clear()

    def erase_other(self, choice):
        messages = get_messages(self.session)
        other_ids = [message.id for message in messages if SECRET not in repr(message)]
        erase(self.session, other_ids[choice % len(other_ids)])

    def run(self, operation, choice):
        operation(self, choice)
        self.checkpoint_configs.append(self.session.state.config)


OPERATION_NAMES = [
    "chat",
    "compact",
    "recall",
    "hand_off",
    "note_fact",
    "fork",
    "copy",
    "erase_other",
]
OPERATIONS = st.tuples(
    st.sampled_from([getattr(SecretThread, name) for name in OPERATION_NAMES]), st.integers(0, 29)
)


@settings(max_examples=settings.default.max_examples // 2)
@given(
    operations_before=st.lists(OPERATIONS, min_size=3, max_size=8),
    operations_after=st.lists(OPERATIONS, max_size=4),
    is_in_tool_call=st.booleans(),
    is_plain_removal=st.booleans(),
    mode=st.sampled_from(["sync", "async"]),
    state_schema=st.sampled_from([None, DeltaState]),
)
def test_erased_secret_is_in_no_later_request_and_not_in_the_state(
    operations_before, operations_after, is_in_tool_call, is_plain_removal, mode, state_schema
):
    thread = SecretThread(is_in_tool_call, mode=mode, state_schema=state_schema)
    session = thread.session
    for operation, choice in operations_before:
        thread.run(operation, choice)
    thread.known_text = "unknown"
    request_count = len(session.model.requests)
    if is_plain_removal:
        call_ids = [m.id for m in get_messages(session) if "'check'" in repr(m) and m.type == "ai"]
        remove(session, thread.secret_id, *call_ids)
        thread.checkpoint_configs = [session.state.config]
    else:
        erase(session, thread.secret_id)
    for operation, choice in [(SecretThread.recall, 0), *operations_after]:
        if not is_plain_removal:
            assert_not_in_state(session)
        thread.run(operation, choice)
    session.run_turn("And now?")
    assert SECRET not in read_packet(session.state).render()
    for request in session.model.requests[request_count:]:
        assert SECRET not in repr(request.messages)
        assert_valid_request(request)
