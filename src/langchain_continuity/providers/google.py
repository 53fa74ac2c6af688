"""Rules for Gemini."""

from typing import override

from langchain_core.language_models import BaseChatModel

from langchain_continuity.providers.base import Provider
from langchain_continuity.providers.media import MediaRates
from langchain_continuity.providers.price_list import find_listed_prices
from langchain_continuity.providers.prices import CachePrices
from langchain_continuity.providers.request_limits import RequestLimits


class Google(Provider):
    """Gemini through the Gemini API or Vertex AI."""

    packages = ("langchain_google_genai", "vertexai")
    server_history_options = ("previous_interaction_id",)
    response_provider_names = ("google_genai", "google_vertexai")
    places_system_before_user = True

    @override
    def get_prices(self, model_name: str) -> CachePrices | None:
        if "gemini" not in model_name:
            return None
        prices = find_listed_prices(model_name) or CachePrices(write=1)
        return prices.model_copy(update={"minimum": 2_048 if "2.5" in model_name else 4_096})

    @override
    def get_request_limits(self, model: BaseChatModel) -> RequestLimits:
        return RequestLimits(max_bytes=20_000_000, max_images=3_000)

    @override
    def get_media_rates(self, model_name: str) -> MediaRates | None:
        if "gemini" not in model_name:
            return None
        return MediaRates(tokens_per_page=560, min_image_tokens=1_120, max_image_tokens=1_120)
