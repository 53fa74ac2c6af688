"""A scripted auxiliary model that both writes and verifies summaries."""

import re

from langchain_continuity.compaction.summary_prompts import VERIFICATION_PROMPT
from langchain_continuity.testing import ScriptedChatModel


def is_verification(request):
    return request.messages[0].text == VERIFICATION_PROMPT


def approve_claims(request):
    """Return a positive verdict on every claim in a verification request."""
    numbers = re.findall(r"^CLAIM (\d+)", request.text, re.MULTILINE)
    return "\n".join(f"{number} yes" for number in numbers)


class SummaryScript:
    """Replies with `verifier` to verifications, else with `summaries`, repeating the last one."""

    def __init__(self, summaries, verifier):
        self.summaries = list(summaries)
        self.verifier = verifier

    def __call__(self, request):
        if is_verification(request):
            reply = self.verifier
        else:
            reply = self.summaries.pop(0) if len(self.summaries) > 1 else self.summaries[0]
        if isinstance(reply, Exception):
            raise reply
        return reply(request) if callable(reply) else reply


def create_summary_model(*summaries, verifier=approve_claims, **options):
    return ScriptedChatModel(default=SummaryScript(summaries, verifier), **options)


def list_summary_inputs(model):
    """Return the user message of each of `model`'s requests that is not a verification."""
    return [request.messages[1].text for request in model.requests if not is_verification(request)]
