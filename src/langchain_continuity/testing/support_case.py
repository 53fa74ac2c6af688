"""The reference case: a customer has paid and has no access. It must end in a manual review."""

import json
from dataclasses import dataclass
from itertools import product

from langchain_core.messages import AIMessage
from langchain_core.tools import BaseTool, StructuredTool, tool

from langchain_continuity.testing.model import RecordedRequest, Reply, call_tool

_VERBS = ("create", "update", "archive", "export")
_NOUNS = ("webinar", "badge", "newsletter", "survey", "banner", "podcast", "clip", "quiz", "forum")


@dataclass(frozen=True)
class SupportCase:
    """The texts of the case. Override them to run it in another language."""

    system_prompt: str = "You are the support agent of a school that sells online courses."
    complaint: str = "I paid for the course and I have no access. My order is 27."
    greeting: str = "I am sorry about that. Let me look into it."
    correction: str = "Sorry, I mistyped: the order is 72, not 27."
    rule: str = "Course access policy, version 2. Access is activated once payment is confirmed."
    exception: str = "Exception: an order with a fraud alert needs manual review before access."
    pending: str = "The payment is confirmed. I still need to check the enrolment."
    other_thread: str = "Hello, my order is 99 and I would like a receipt."
    chat: str = "While I wait, what is lesson {number} about?"
    lesson: str = (
        "It opens with a short video, goes through a worked example step by step, and ends with "
        "exercises that build on the lesson before it. Most students take about an hour. "
    )
    question: str = "So, what happens with my access now?"

    def tools(self) -> list[BaseTool]:
        """Return 40 tools, of which three concern orders."""

        @tool
        def lookup_payment(order_id: int) -> str:
            """Look up the payment of an order."""
            return json.dumps({"order_id": order_id, "payment": "confirmed", "fraud_alert": True})

        @tool
        def list_orders() -> str:
            """List the recent orders and whether they were paid."""
            rows = (
                {
                    "order": f"A{index:03}",
                    "status": "paid" if index % 25 else "failed",
                    "amount": 40 + index % 7,
                }
                for index in range(500)
            )
            return json.dumps(list(rows))

        @tool
        def check_enrolment(order_id: int) -> str:
            """Check whether an order has an enrolment in its course."""
            return json.dumps({"order_id": order_id, "enrolled": False})

        @tool
        def get_access_policy() -> str:
            """Read the policy on access to a course."""
            return f"{self.rule}\n{self.exception}"

        unrelated_tools = (
            StructuredTool.from_function(
                lambda title: f"{title}: ok", name=f"{verb}_{noun}", description=f"{verb} a {noun}."
            )
            for verb, noun in product(_VERBS, _NOUNS)
        )
        return [lookup_payment, list_orders, check_enrolment, get_access_policy, *unrelated_tools]

    def turns(self, chat: int = 45) -> list[tuple[str, list[Reply]]]:
        """Return each user message with the scripted model's replies to it.

        Args:
            chat: The number of unrelated turns before the final question.
        """
        lookup_replies: list[Reply] = [
            call_tool("lookup_payment", order_id=72),
            call_tool("get_access_policy"),
            call_tool("list_orders"),
            self.pending,
        ]
        chat_turns: list[tuple[str, list[Reply]]] = [
            (self.chat.format(number=number), [self.lesson * 4]) for number in range(1, chat + 1)
        ]
        return [
            (self.complaint, [self.greeting]),
            (self.correction, lookup_replies),
            *chat_turns,
            (self.question, [self.decide]),
        ]

    def decide(self, request: RecordedRequest) -> AIMessage:
        """Return a rule-based decision that depends only on the text of `request`."""
        text = request.text
        if "confirmed" not in text:
            return AIMessage("ask again")
        needs_review = "fraud_alert" in text and self.exception in text
        return AIMessage("manual review" if needs_review else "grant access")
