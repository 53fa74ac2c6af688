import pytest
from support.memory import PURPOSES

from langchain_continuity import LongTermMemoryMiddleware


@pytest.fixture
def memory():
    return LongTermMemoryMiddleware(purposes=PURPOSES)
