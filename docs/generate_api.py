"""Writes `api.md` from the signatures and docstrings of the public names."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

from langchain_core.tools import BaseTool

import langchain_continuity
import langchain_continuity.testing
from langchain_continuity.middleware.options import Options

API_PATH = Path(__file__).with_name("api.md")
MAX_LINE_LENGTH = 100

# For a class that also has members for the library's own use, the members that users may rely on.
PUBLIC_MEMBERS = {
    "Call": {"clock", "context", "first_in_turn"},
    "ContinuityMiddleware": {"__init__", "section", "share", "prepare", "show", "around"},
    "ContinuityPacket": {
        *langchain_continuity.ContinuityPacket.model_fields,
        "section",
        "render",
        "to_message",
    },
    "Memory": {*langchain_continuity.Memory.model_fields},
    "Record": {"family", "key", "after_compaction"},
    "RequestLimits": {*langchain_continuity.RequestLimits._fields},
}

type Function = ast.FunctionDef | ast.AsyncFunctionDef


def render_api_reference() -> str:
    """Return the text of `api.md`."""
    blocks = [
        "# API reference",
        "`python docs/generate_api.py` writes this page from the docstrings.",
        *render_module(langchain_continuity),
        *render_module(langchain_continuity.testing),
        "## Keyword arguments of every middleware",
        *render_object("Options", Options),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_module(module: ModuleType) -> Iterator[str]:
    names = sorted(module.__all__, key=str.lower)
    yield f"## `{module.__name__}`"
    yield ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
    for name in names:
        yield from render_object(name, getattr(module, name))


def render_object(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if isinstance(value, BaseTool):
        yield f"A tool with the arguments {', '.join(f'`{name}`' for name in value.args)}."
        yield value.description
        return
    node = ast.parse(inspect.getsource(value)).body[0]
    if isinstance(node, ast.ClassDef):
        yield from render_class(node, value)
    else:
        yield from render_function(node, name)


def render_class(node: ast.ClassDef, value: type) -> Iterator[str]:
    members = {
        name: (member, following)
        for member, following in pairwise([*node.body, None])
        if (name := get_member_name(member)) and is_public_member(value, name)
    }
    if constructor := members.pop("__init__", None):
        yield render_signature(constructor[0], node.name)
    docstring = render_docstring(ast.get_docstring(node))
    attributes = []
    for name, (member, following) in members.items():
        if attribute := render_attribute(member, following):
            if f"- `{name}`:" in docstring:  # The class's docstring describes it.
                docstring = docstring.replace(f"- `{name}`:", f"{attribute}:")
            else:
                attributes.append(attribute)
    yield docstring
    yield "\n".join(attributes)
    for name, (member, _) in members.items():
        if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef) and not is_property(member):
            yield from render_function(member, f"{node.name}.{name}")


def get_member_name(node: ast.stmt) -> str | None:
    match node:
        case ast.AnnAssign(target=ast.Name(id=name)):
            return name
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            return name
    return None


def is_public_member(owner: type, name: str) -> bool:
    """Return whether to list the member. An override is documented by its base class."""
    if owner.__name__ in PUBLIC_MEMBERS:
        return name in PUBLIC_MEMBERS[owner.__name__]
    if name.startswith("_"):
        return name == "__init__"
    return not any(hasattr(base, name) for base in owner.__bases__) and name != "write_packet"


def is_property(node: Function) -> bool:
    return any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list)


def render_attribute(node: ast.stmt, following: ast.stmt | None) -> str:
    """Return the list item for a field or a property, or `""` for a method."""
    if isinstance(node, ast.AnnAssign):
        declaration = ast.unparse(node)
        docstring = following.value.value if isinstance(following, ast.Expr) else ""
    elif is_property(node):
        declaration = f"{node.name}: {ast.unparse(node.returns)}"
        docstring = ast.get_docstring(node) or ""
    else:
        return ""
    return f"- `{declaration}`: {' '.join(docstring.split())}".removesuffix(": ")


def render_function(node: Function, name: str) -> Iterator[str]:
    yield render_signature(node, name)
    yield render_docstring(ast.get_docstring(node))


def render_signature(node: Function, name: str) -> str:
    node.args.args = [argument for argument in node.args.args if argument.arg != "self"]
    prefix = "async " if isinstance(node, ast.AsyncFunctionDef) else ""
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    parameters = re.sub(r"(?<=\S)=(?=\S)", " = ", ast.unparse(node.args))
    signature = f"{prefix}{name}({parameters}){returns}"
    if len(signature) > MAX_LINE_LENGTH:
        lines = re.sub(r", (?=\*|\w+:)", ",\n    ", parameters)
        signature = f"{prefix}{name}(\n    {lines},\n){returns}"
    return f"```text\n{signature}\n```"


def render_docstring(docstring: str | None) -> str:
    """Return a Google-style docstring as Markdown."""

    def render_section(match: re.Match[str]) -> str:
        title = match["title"]
        text = textwrap.dedent(match["body"]).strip()
        if title == "Example":
            # The tests run `python` blocks, and these are fragments.
            return text.replace("```python", "```py") + "\n\n"
        text = re.sub(r"\n +", " ", text)
        if title == "Returns":
            return f"Returns: {text}\n\n"
        prefix = "Raises " if title == "Raises" else ""
        return re.sub(r"(?m)^([\w*.]+):", rf"- {prefix}`\1`:", text) + "\n\n"

    section = r"(?m)^(?P<title>Args|Attributes|Example|Raises|Returns):\n(?P<body>(?: .*\n|\n)+)"
    return re.sub(section, render_section, f"{docstring or ''}\n").strip()


if __name__ == "__main__":
    API_PATH.write_text(render_api_reference(), encoding="utf-8")
