"""Rules for servers of open-weight models: Ollama, and OpenAI-compatible ones such as vLLM."""

import re
from typing import override

from langchain_core.language_models import BaseChatModel

from langchain_continuity.providers.base import Provider

_OVERFLOW_PATTERN = re.compile(
    # llama.cpp, Ollama and SGLang
    r"(?:exceeds?|longer than) (?:the )?(?:available |maximum |model's )?"
    r"context (?:size|length|window)"
    # vLLM, DeepSeek, Mistral, OpenRouter and xAI
    r"|maximum (?:context|prompt|model) length"
    # Text Generation Inference
    r"|`inputs` (?:tokens \+ `max_new_tokens` must be|must have less than)",
    re.IGNORECASE,
)


class OpenModels(Provider):
    """Servers that are identified only by their error messages, not by a LangChain namespace."""

    @override
    def is_overflow_error(self, error: Exception) -> bool:
        return _OVERFLOW_PATTERN.search(str(error)) is not None


class HostedModels(Provider):
    """The clients of vendors that have a prompt cache, and no other rule of their own."""

    packages = ("langchain_deepseek", "langchain_xai")
    has_listed_prices = True


class Ollama(Provider):
    """`ChatOllama`."""

    packages = ("langchain_ollama",)

    @override
    def get_token_limits(self, model: BaseChatModel) -> tuple[int | None, int | None]:
        # Ollama silently drops messages beyond `num_ctx`, regardless of the model's own window.
        profile_window, _ = super().get_token_limits(model)
        context_window = getattr(model, "num_ctx", None) or profile_window
        # A negative `num_predict` means that the output is unlimited.
        num_predict = getattr(model, "num_predict", None) or 0
        return context_window, num_predict if num_predict > 0 else None
