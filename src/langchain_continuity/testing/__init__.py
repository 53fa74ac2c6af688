"""Test utilities: a scripted model that records its requests, and a comparison of decisions."""

from langchain_continuity.testing.decisions import (
    DecisionCheck,
    Probe,
    ProbeResult,
    check_decisions,
)
from langchain_continuity.testing.model import RecordedRequest, ScriptedChatModel, call_tool
from langchain_continuity.testing.support_case import SupportCase

__all__ = [
    "DecisionCheck",
    "Probe",
    "ProbeResult",
    "RecordedRequest",
    "ScriptedChatModel",
    "SupportCase",
    "call_tool",
    "check_decisions",
]
