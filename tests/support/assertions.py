"""Assertions about the requests that a model receives."""


def assert_valid_request(request):
    """Assert the providers' rules: role order, no empty message, one result for each tool call."""
    messages = [message for message in request.messages if message.type != "system"]
    assert messages[0].type == "human"
    # A request may end on a prefill, which has no metadata, but not on a model's finished answer.
    assert messages[-1].type != "ai" or not messages[-1].response_metadata
    pending_call_ids = set()
    previous_type = None
    for message in messages:
        tool_calls = getattr(message, "tool_calls", ())
        has_blocks = isinstance(message.content, list) and message.content
        assert message.text.strip() or tool_calls or has_blocks
        if message.type == "tool":
            pending_call_ids.remove(message.tool_call_id)
        else:
            assert not pending_call_ids
            assert not (message.type == previous_type == "ai")
            assert not getattr(message, "invalid_tool_calls", None)
            pending_call_ids = {call["id"] for call in tool_calls}
        previous_type = message.type
    assert not pending_call_ids
