"""A compaction strategy with which a test decides what the packet holds."""

from langchain_continuity import CompactionStrategy


class RetainTexts(CompactionStrategy):
    """Retains only those of `texts` that a message contains."""

    def __init__(self, *texts):
        self.texts = texts

    def select_lines(self, history):
        return [m.retain(text) for m in history.messages for text in self.texts if text in m.text]
