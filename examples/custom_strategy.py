"""A retention policy of your own: the first request, then the latest messages that fit."""

from langchain.agents import create_agent

from langchain_continuity import (
    CompactionStrategy,
    ProvenanceSummarizationMiddleware,
    context_stack,
)
from langchain_continuity.testing import ScriptedChatModel


class FirstAndLatest(CompactionStrategy):
    def select_lines(self, history):
        first, *others = history.messages
        lines = []
        remaining_tokens = history.target_tokens
        for message in (first, *reversed(others)):
            retained = message.retain()
            remaining_tokens -= history.count_tokens(retained.line.render()) + 1
            if remaining_tokens < 0:
                break
            lines.append(retained)
        return lines


summarization = ProvenanceSummarizationMiddleware(strategy=FirstAndLatest())
model = ScriptedChatModel()
agent = create_agent(model, middleware=context_stack(2_000, use=[summarization]))

messages = [("user", "Plan my trip to Lisbon."), ("assistant", "Gladly.")]
for day in range(1, 200):
    messages += [("user", f"What about day {day}?"), ("assistant", f"Day {day} is free.")]
agent.invoke({"messages": [*messages, "Thanks."]})

request = model.requests[-1].text
assert "Plan my trip to Lisbon." in request
assert "Day 180 is free." in request
assert "Day 20 is free." not in request
print(request[:300])
