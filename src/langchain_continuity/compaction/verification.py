"""Has the auxiliary model verify claims against the messages that they cite."""

from collections import defaultdict
from collections.abc import Sequence

from langchain_continuity.compaction.dialogue import USER_ROLES
from langchain_continuity.compaction.records import StoredClaim
from langchain_continuity.compaction.summary_prompts import VERIFICATION_PROMPT, parse_verdicts
from langchain_continuity.compaction.summary_sources import SourceRenderer
from langchain_continuity.messages.transcript import Transcript
from langchain_continuity.request.auxiliary_model import AuxiliaryClient
from langchain_continuity.text.markup import quote_lines
from langchain_continuity.text.terms import extract_terms

_MAX_CONTEXT_CHARS = 400
"""An uncited user message up to this length is shown too, because it may be a correction."""


async def verify_claims(
    client: AuxiliaryClient, renderer: SourceRenderer, claims: Sequence[StoredClaim], span: range
) -> list[bool | None] | None:
    """Return the model's verdict on each of `claims`, or `None` if a request fails.

    A verdict is `None` if the reply has none for that claim. There is one request, unless it
    would exceed `client.input_limit`.

    Args:
        span: The indexes of the messages from which `claims` were written.
    """
    if not claims:
        return []
    input_text = await client.io.work(_render_input, renderer, claims, span)
    if client.counter(VERIFICATION_PROMPT + input_text) > client.input_limit:
        if len(claims) == 1:
            return [None]
        middle = len(claims) // 2
        first = await verify_claims(client, renderer, claims[:middle], span)
        second = first and await verify_claims(client, renderer, claims[middle:], span)
        return first + second if first and second else None
    reply = await client.generate_text("verification", VERIFICATION_PROMPT, input_text)
    if reply is None:
        return None
    verdicts = parse_verdicts(reply)
    return [verdicts.get(number) for number in range(1, len(claims) + 1)]


def is_literal_excerpt(transcript: Transcript, claim: StoredClaim, span: range) -> bool:
    """Return whether `claim` can be shown, as unverified, although it has no verdict.

    Its terms must be consecutive in a user message that it cites, and absent from the later ones.
    """
    terms = extract_terms(claim.text)
    messages = transcript.parsed_messages
    for index in reversed(span):
        if messages[index].role in USER_ROLES:
            message_terms = extract_terms(messages[index].text)
            if not set(terms).isdisjoint(message_terms):
                is_consecutive = f" {' '.join(terms)} " in f" {' '.join(message_terms)} "
                return is_consecutive and index in claim.sources
    return False


def _render_input(renderer: SourceRenderer, claims: Sequence[StoredClaim], span: range) -> str:
    """Return the cited messages in order, each once, with each claim after its last source."""
    transcript = renderer.transcript
    claim_lines = defaultdict[int, list[str]](list)
    for number, claim in enumerate(claims, 1):
        refs = ", ".join(map(transcript.get_ref, claim.sources))
        claim_lines[max(claim.sources)].append(
            f"CLAIM {number} [{refs}]: {quote_lines(claim.text)}"
        )
    indexes = {*claim.sources for claim in claims}
    for index in range(max(min(indexes), span.start), span.stop):
        message = transcript.parsed_messages[index]
        if message.role in USER_ROLES and len(message.text) <= _MAX_CONTEXT_CHARS:
            indexes.add(index)
    lines = [*(renderer.render_message(index), *claim_lines[index]) for index in sorted(indexes)]
    return "\n".join(filter(None, lines))
