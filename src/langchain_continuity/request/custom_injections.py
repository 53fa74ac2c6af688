"""The injections that an application's own middleware adds with `ContinuityMiddleware.show`."""

from langchain_continuity.errors import SetupError
from langchain_continuity.messages.parsed_message import TOKENS_PER_MESSAGE
from langchain_continuity.request.call import Call
from langchain_continuity.request.records import PACKET_SECTION, ContextInjection
from langchain_continuity.request.request_message import REQUIRED_SECTIONS
from langchain_continuity.text.markup import format_inline, quote_lines, wrap_in_reserved_tag
from langchain_continuity.text.serialization import compute_digest, replace_surrogates

_RESERVED_SECTIONS = (*REQUIRED_SECTIONS, PACKET_SECTION, "history", "results", "tools")


class CustomInjection(ContextInjection):
    family = "stage_note"

    stage: str
    """The `section` of the middleware that added it."""
    name: str = ""

    @property
    def section(self) -> str:  # type: ignore[override]
        return self.stage


def set_custom_injection(call: Call, section: str, name: str, text: str, max_tokens: int) -> bool:
    """Keep `text` in the request, replacing any other text with the same `section` and `name`.

    An empty `text` only removes the earlier one.

    Returns:
        `False` if `text` was omitted because the section would exceed `max_tokens`.
    """
    if section in _RESERVED_SECTIONS:
        raise SetupError(f"section={section!r} is the library's own. Choose another name.")
    line = f"{format_inline(section, 60)}: {quote_lines(replace_surrogates(text))}"
    rendered_text = wrap_in_reserved_tag(line)
    in_section = [record for record in call.ledger.all(CustomInjection) if record.stage == section]
    with_same_name = [record for record in in_section if record.name == name]
    if any(record.text == rendered_text for record in with_same_name):
        call.retain_injections(with_same_name)
        return True

    call.remove_injections(with_same_name, f"a changed note of {section}")
    if not text.strip():
        return True

    section_texts = [rendered_text, *(record.text for record in in_section if record.name != name)]
    section_tokens = sum(
        call.counter(section_text, max_tokens) + TOKENS_PER_MESSAGE
        for section_text in section_texts
    )
    if section_tokens > max_tokens:
        call.log.record_exclusion(name or section, section, f"over the share for {section}")
        return False
    call.add_injection(
        CustomInjection, [line], compute_digest([section, name]), stage=section, name=name
    )
    return True
