"""Middlewares for LangChain's `create_agent` that decide what the model sees on each call."""

from langchain_continuity.cache import cache_size, clear_caches, set_cache_limit
from langchain_continuity.compaction.checks import Claim
from langchain_continuity.compaction.default_strategy import DefaultCompactionStrategy
from langchain_continuity.compaction.packet import ContinuityPacket
from langchain_continuity.compaction.strategy import (
    CompactionInput,
    CompactionStrategy,
    HistoryMessage,
    RetainedLine,
)
from langchain_continuity.erasure import acopy_thread, aerase_messages, copy_thread, erase_messages
from langchain_continuity.errors import (
    BudgetExceededError,
    FormatError,
    ScopeError,
    SetupError,
    TrustError,
)
from langchain_continuity.facts.consolidate import FactState, consolidate
from langchain_continuity.facts.fact import Fact
from langchain_continuity.facts.sources import fact_artifact
from langchain_continuity.facts.thread import context_update, read_facts
from langchain_continuity.handoff.context import read_packet
from langchain_continuity.memory.store import Memory
from langchain_continuity.middleware.base import ContinuityMiddleware
from langchain_continuity.middleware.budget import ContextBudgetMiddleware
from langchain_continuity.middleware.deep_agents import deep_agent_stack
from langchain_continuity.middleware.dynamic_prompt import DynamicPromptMiddleware
from langchain_continuity.middleware.facts import FactConsolidationMiddleware
from langchain_continuity.middleware.handoff import HandoffMiddleware, Subagent
from langchain_continuity.middleware.managed_model import ManagedModel, apply_update
from langchain_continuity.middleware.memory import LongTermMemoryMiddleware
from langchain_continuity.middleware.retrieval import RetrievalMiddleware
from langchain_continuity.middleware.stack import context_stack
from langchain_continuity.middleware.summarization import ProvenanceSummarizationMiddleware
from langchain_continuity.middleware.tool_results import ToolResultTrimmingMiddleware
from langchain_continuity.middleware.tool_selection import ToolSelectionMiddleware
from langchain_continuity.providers import register_provider
from langchain_continuity.providers.base import Provider
from langchain_continuity.providers.media import MediaRates
from langchain_continuity.providers.prices import CachePrices
from langchain_continuity.providers.request_limits import RequestLimits
from langchain_continuity.recall.tool import recall
from langchain_continuity.reports.auxiliary_usage import AuxiliaryUsage
from langchain_continuity.reports.report import ContextReport, ReportItem
from langchain_continuity.reports.telemetry import disable_opentelemetry, enable_opentelemetry
from langchain_continuity.request.budget import Budget, Item, Packing, Shares, pack
from langchain_continuity.request.call import Call
from langchain_continuity.request.pins import Pin
from langchain_continuity.state.record_store import Record
from langchain_continuity.state.schema import ContinuityState, DeltaState
from langchain_continuity.state.signatures import sign
from langchain_continuity.tool_selection.retriever import ContinuityToolRetriever

# The developer tools load on first use, so that an agent in production does not import them.
lazy from langchain_continuity.devtools.evaluation.evaluator import evaluate_log
lazy from langchain_continuity.devtools.inspector import Inspector

__all__ = [
    "AuxiliaryUsage",
    "Budget",
    "BudgetExceededError",
    "CachePrices",
    "Call",
    "Claim",
    "CompactionInput",
    "CompactionStrategy",
    "ContextBudgetMiddleware",
    "ContextReport",
    "ContinuityMiddleware",
    "ContinuityPacket",
    "ContinuityState",
    "ContinuityToolRetriever",
    "DefaultCompactionStrategy",
    "DeltaState",
    "DynamicPromptMiddleware",
    "Fact",
    "FactConsolidationMiddleware",
    "FactState",
    "FormatError",
    "HandoffMiddleware",
    "HistoryMessage",
    "Inspector",
    "Item",
    "LongTermMemoryMiddleware",
    "ManagedModel",
    "MediaRates",
    "Memory",
    "Packing",
    "Pin",
    "ProvenanceSummarizationMiddleware",
    "Provider",
    "Record",
    "ReportItem",
    "RequestLimits",
    "RetainedLine",
    "RetrievalMiddleware",
    "ScopeError",
    "SetupError",
    "Shares",
    "Subagent",
    "ToolResultTrimmingMiddleware",
    "ToolSelectionMiddleware",
    "TrustError",
    "acopy_thread",
    "aerase_messages",
    "apply_update",
    "cache_size",
    "clear_caches",
    "consolidate",
    "context_stack",
    "context_update",
    "copy_thread",
    "deep_agent_stack",
    "disable_opentelemetry",
    "enable_opentelemetry",
    "erase_messages",
    "evaluate_log",
    "fact_artifact",
    "pack",
    "read_facts",
    "read_packet",
    "recall",
    "register_provider",
    "set_cache_limit",
    "sign",
]
