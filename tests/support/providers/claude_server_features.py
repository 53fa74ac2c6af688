"""The rules of Claude's server tools, compaction and context editing, and blocks that use them."""

from uuid import uuid4

from support.providers.protocols import require, to_blocks

CLEARED_RESULT = "[cleared by context management]"


def make_server_call(name="web_search", **arguments):
    call_id = f"srvtoolu_{uuid4().hex[:8]}"
    return {"type": "server_tool_use", "id": call_id, "name": name, "input": arguments}


def make_search_result(call, url="https://example.org/tides", encrypted_content="c2VhbGVk"):
    page = {"type": "web_search_result", "url": url, "title": "Tide tables"}
    content = [page | {"encrypted_content": encrypted_content}]
    return {"type": "web_search_tool_result", "tool_use_id": call["id"], "content": content}


def make_code_result(call, stdout="done"):
    output = {"type": "code_execution_result", "stdout": stdout, "stderr": "", "return_code": 0}
    content = output | {"content": []}
    return {"type": "code_execution_tool_result", "tool_use_id": call["id"], "content": content}


def make_caller(call):
    return {"type": "code_execution_20260120", "tool_id": call["id"]}


def is_compaction(block):
    return block["type"] == "compaction" and bool(block.get("content"))


def drop_compacted_blocks(blocks):
    """Return `blocks` from the last compaction block on. The API ignores the others."""
    start = max((index for index, block in enumerate(blocks) if is_compaction(block)), default=0)
    return blocks[start:]


def get_context_edit(body, type_prefix):
    edits = body.get("context_management", {}).get("edits", ())
    return next((edit for edit in edits if edit["type"].startswith(type_prefix)), None)


def hide_unread_results(body, blocks):
    """Return `blocks` without the results that go to running code or that an edit clears."""
    calls = [block for block in blocks if block["type"] == "tool_use"]
    contents = {call["id"]: "" for call in calls if _get_program_id(call)}
    if edit := get_context_edit(body, "clear_tool_uses"):
        old_calls = calls[: -edit.get("keep", {"value": 3})["value"]]
        if len(calls) > edit["trigger"]["value"]:
            excluded_names = edit.get("exclude_tools", ())
            for call in old_calls:
                if call["name"] not in excluded_names:
                    contents[call["id"]] = CLEARED_RESULT
    return [
        block | {"content": contents[block["tool_use_id"]]}
        if block["type"] == "tool_result" and block["tool_use_id"] in contents
        else block
        for block in blocks
    ]


def has_server_call(message):
    return any(
        block["type"] == "server_tool_use" or block["type"].endswith("_tool_result")
        for block in to_blocks(message["content"])
    )


def check_server_blocks(body):
    pending_ids = set()
    for message_index, message in enumerate(body["messages"]):
        blocks = to_blocks(message["content"])
        if message["role"] != "assistant":
            require(
                not pending_ids or all(block["type"] == "tool_result" for block in blocks),
                f"server tool use {pending_ids} was found without a corresponding result block",
            )
            continue
        for block_index, block in enumerate(blocks):
            if block["type"] == "server_tool_use":
                pending_ids.add(block["id"])
            elif block["type"].endswith("_tool_result"):
                require(block["tool_use_id"] in pending_ids, "server result without its tool use")
                pending_ids.remove(block["tool_use_id"])
            elif program_id := _get_program_id(block):
                require(program_id in pending_ids, "`caller` without its server tool use")
            elif is_compaction(block) and block.get("signature"):
                require(message_index == block_index == 0, "compaction_block_misplaced")


def _get_program_id(block):
    return (block.get("caller") or {}).get("tool_id")
