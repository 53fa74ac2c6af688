"""HMAC-signed state updates, for an application that calls its agent through a JSON API."""

import hmac
import json
import logging
import os
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from uuid import uuid4

from langchain_core.messages import BaseMessage

from langchain_continuity.errors import SetupError, TrustError
from langchain_continuity.messages.parsed_message import CONTINUITY_KEY
from langchain_continuity.messages.trust_flag import is_trusted, remove_trust_flag
from langchain_continuity.state.handoff_messages import build_handoff_record, is_handoff_message
from langchain_continuity.state.migrations import RESERVED_KEYS
from langchain_continuity.state.pending_updates import put_patch_records
from langchain_continuity.state.record_store import (
    FORMAT_VERSION,
    Record,
    RecordStore,
    build_patch,
    merge_patch,
)

logger = logging.getLogger("langchain_continuity")

SIGNED_KEY = "signed"
"""The only key of a signed state write. Its value is the token, `signature.payload`."""
SIGNING_KEY_VARIABLE = "CONTINUITY_SIGNING_KEY"
_MIN_KEY_LENGTH = 32


class SignedUpdate(Record):
    """An update with a valid signature. It is pending until a model call can check `thread_id`."""

    family = "signed_update"

    thread_id: str
    expires: float
    """A Unix timestamp."""
    patch: dict[str, Any]


class AppliedUpdate(Record):
    """Prevents a replay of the `SignedUpdate` with the same key, until that update expires."""

    family = "applied_update"

    expires: float


def sign(
    update: Mapping[str, Any],
    *,
    thread_id: object,
    key: str | None = None,
    lifetime: timedelta = timedelta(hours=1),
) -> dict[str, Any]:
    """Sign an agent input or a state update, so that it remains trusted when sent as JSON.

    Example:
        ```python
        update = {"messages": [seed, "Hello"], **context_update(pins=["Never promise a refund."])}
        client.runs.wait(thread_id, "agent", input=sign(update, thread_id=thread_id))
        ```

    Args:
        update: Contains the return value of `context_update`, messages from `to_message`, or both.
        thread_id: The only thread on which the update is valid, or None for a run with no thread.
        key: The signing key. Defaults to the first key in the environment variable
            `CONTINUITY_SIGNING_KEY`.
        lifetime: The time within which the update must reach the agent.

    Returns:
        A copy of `update` with serialized messages and a signed token under `continuity`.

    Raises:
        SetupError: There is no signing key.
        TrustError: The key is too short, or `update["continuity"]` is not from `context_update`.
    """
    signing_keys = _load_signing_keys() if key is None else [_encode_signing_key(key)]
    if not signing_keys:
        raise SetupError(f"Signing requires a key. Pass key=, or set {SIGNING_KEY_VARIABLE}.")
    patch = update.get(CONTINUITY_KEY)
    if patch and not is_trusted(patch):
        raise TrustError(
            f"Only the return value of context_update can be signed, not other "
            f"{CONTINUITY_KEY!r} data."
        )
    signed_update = dict(update)
    messages = update.get("messages")
    if isinstance(messages, BaseMessage):
        messages = [messages]
    if isinstance(messages, list):
        signed_update["messages"], handoff_records = _serialize_messages(messages)
        if handoff_records:
            patch = merge_patch(patch, build_patch(handoff_records))
    patch = patch or {}
    record = SignedUpdate(
        key=uuid4().hex,
        thread_id="" if thread_id is None else str(thread_id),
        expires=time.time() + lifetime.total_seconds(),
        patch=remove_trust_flag(merge_patch({}, patch)),
    )
    payload_json = json.dumps(remove_trust_flag(_prepend_deletions(patch, build_patch([record]))))
    payload = urlsafe_b64encode(payload_json.encode()).decode()
    signature = _compute_signature(signing_keys[0], payload)
    signed_update[CONTINUITY_KEY] = {SIGNED_KEY: f"{signature}.{payload}"}
    return signed_update


def _prepend_deletions(patch: Mapping[str, Any], signed_patch: dict[str, Any]) -> dict[str, Any]:
    """Return `signed_patch` with the deletions in `patch`, which cannot wait for a model call."""
    for family, changes in patch.items():
        if family not in RESERVED_KEYS:
            deletions = {key: None for key, fields in changes.items() if fields is None}
            if deletions:
                signed_patch[family] = deletions | signed_patch.get(family, {})
    return signed_patch


def _serialize_messages(items: list[Any]) -> tuple[list[Any], list[Record]]:
    """Return `items` with each message object as JSON, and a record for each handoff message."""
    serialized_items = []
    handoff_records: list[Record] = []
    for item in items:
        if not isinstance(item, BaseMessage):
            serialized_items.append(item)
            continue
        # A handoff record refers to its message by ID.
        message: Any = item.model_copy(update={"id": item.id or str(uuid4())})
        if is_handoff_message(message):
            handoff_records.append(build_handoff_record(message))
        serialized_items.append(message.model_dump(mode="json"))
    return serialized_items, handoff_records


def verify_token(token: object) -> dict[str, Any]:
    """Return the state patch in `token`, which `sign` created.

    Raises:
        TrustError: `token` was not signed with one of this process's keys, has expired, or is in
            a newer format.
    """
    signing_keys = _load_signing_keys()
    if not signing_keys:
        raise TrustError(
            f"A signed update was received, but {SIGNING_KEY_VARIABLE} is not set for the agent."
        )
    token_text = token if isinstance(token, str) else ""
    signature, _, payload = token_text.partition(".")
    signature_bytes = signature.encode(errors="replace")
    expected_signatures = (_compute_signature(key, payload).encode() for key in signing_keys)
    if not any(hmac.compare_digest(signature_bytes, expected) for expected in expected_signatures):
        raise TrustError(f"This update's signature matches no key in {SIGNING_KEY_VARIABLE}.")
    patch: dict[str, Any] = json.loads(urlsafe_b64decode(payload))
    if patch["format"] > FORMAT_VERSION:
        # Storing the patch would make the thread unreadable for this release.
        raise TrustError(
            "This update was signed by a newer release. Upgrade langchain-continuity for the agent."
        )
    updates = RecordStore(merge_patch({}, patch)).all(SignedUpdate)
    if any(update.expires < time.time() for update in updates):
        raise TrustError("This signed update has expired. Sign it again, or increase its lifetime.")
    return patch


def apply_signed_updates(record_store: RecordStore, thread_id: str | None) -> list[str]:
    """Apply the pending signed updates in `record_store` that were signed for `thread_id`.

    Returns:
        A report event for each update that was discarded because it is for another thread.
    """
    events = []
    for update in record_store.all(SignedUpdate):
        record_store.drop(update)
        if update.thread_id != (thread_id or ""):
            events.append("signed update left out: it is for another thread")
            logger.warning("A signed update was discarded because it is for another thread.")
        elif not record_store.get(AppliedUpdate, update.key):
            put_patch_records(record_store, update.patch)
            record_store.put(AppliedUpdate(key=update.key, expires=update.expires))
    for applied_update in record_store.all(AppliedUpdate):
        if applied_update.expires < time.time():
            record_store.drop(applied_update)
    return events


def _load_signing_keys() -> list[bytes]:
    """Return the comma-separated keys in the environment. A list allows rotation with no outage."""
    keys = os.environ.get(SIGNING_KEY_VARIABLE, "").split(",")
    return [_encode_signing_key(key.strip()) for key in keys if key]


def _encode_signing_key(key: str) -> bytes:
    """Return `key` as bytes, or raise `TrustError` if it is too short."""
    if len(key) < _MIN_KEY_LENGTH:
        raise TrustError(
            f"A signing key must have at least {_MIN_KEY_LENGTH} characters, not {len(key)}. "
            "Generate one with secrets.token_hex()."
        )
    return key.encode()


def _compute_signature(key: bytes, payload: str) -> str:
    signed_bytes = f"{CONTINUITY_KEY} update:{payload}".encode(errors="replace")
    return hmac.new(key, signed_bytes, "sha256").hexdigest()
