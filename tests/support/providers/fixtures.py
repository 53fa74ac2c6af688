"""Pytest fixtures that start mock providers."""

import pytest

from support.providers.server import PROTOCOLS, MockProvider


@pytest.fixture
def start_provider():
    """Yield a function that starts a `MockProvider`, and stop each one after the test."""
    providers = []

    def create_provider(kind, **options):
        provider = MockProvider(kind, **options)
        providers.append(provider)
        return provider

    yield create_provider
    for provider in providers:
        provider.close()


@pytest.fixture(params=PROTOCOLS)
def provider(request, start_provider):
    return start_provider(request.param)


@pytest.fixture
def claude(start_provider):
    return start_provider("claude")
