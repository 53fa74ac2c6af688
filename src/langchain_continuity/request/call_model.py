"""The properties of a `Call` that depend only on its model and settings."""

from collections.abc import Callable, Hashable
from operator import is_
from typing import Any

from langchain.agents.middleware import ModelRequest

from langchain_continuity import providers
from langchain_continuity.providers.base import Provider, merge_model_settings
from langchain_continuity.providers.prices import CachePrices, CompactionCostModel
from langchain_continuity.text.tokens import TokenCounter, get_token_counter


class ModelMixin:
    """The model's name, provider, tokenizer and prices. `Call` defines the fields."""

    request: ModelRequest[Any]
    custom_counter: Callable[[str], int] | None
    fidelity: float
    prices: CachePrices | None
    _memo: dict[Hashable, tuple[tuple[object, ...], Any]]

    def _memoize[T](self, key: Hashable, inputs: tuple[object, ...], compute: Callable[[], T]) -> T:
        """Return `compute()`, cached under `key` while `inputs` are the same objects."""
        entry = self._memo.get(key)
        if entry is None or not all(map(is_, inputs, entry[0], strict=True)):
            entry = self._memo[key] = (inputs, compute())
        value: T = entry[1]
        return value

    @property
    def model_name(self) -> str:
        model = self.request.model
        return self._memoize("model_name", (model,), lambda: providers.get_model_name(model))

    @property
    def provider(self) -> Provider:
        """The rules of the model's provider."""
        model = self.request.model
        return self._memoize("provider", (model,), lambda: providers.get_provider(model))

    @property
    def _merged_settings(self) -> dict[str, Any]:
        inputs = (self.request.model, self.request.model_settings)
        return self._memoize("settings", inputs, lambda: merge_model_settings(*inputs))

    @property
    def _is_clearing_results(self) -> bool:
        inputs = (self.request.model, self.request.model_settings)
        return self._memoize(
            "clearing", inputs, lambda: self.provider.is_clearing_results(self._merged_settings)
        )

    @property
    def counter(self) -> TokenCounter:
        def load_counter() -> TokenCounter:
            encoding_name = providers.get_encoding_name(self.model_name)
            return get_token_counter(encoding_name, self.custom_counter)

        return self._memoize("counter", (self.request.model, self.custom_counter), load_counter)

    @property
    def known_prices(self) -> CachePrices | None:
        """`prices`, else the provider's. `None` if the library does not know the model."""
        request = self.request
        inputs = (request.model, request.model_settings)
        return self.prices or self._memoize(
            "prices", inputs, lambda: providers.get_request_prices(request)
        )

    @property
    def cost_model(self) -> CompactionCostModel:
        return CompactionCostModel(self.fidelity, self.known_prices or providers.DEFAULT_PRICES)
