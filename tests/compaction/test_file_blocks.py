"""A compaction retains the files, blocks and paths that the next calls are likely to need."""

import re

from langchain_core.messages import AIMessage, HumanMessage
from support.histories import compact_after, make_exchange, make_source


def read_file(path, text):
    return make_exchange("read_file", text, path=path)


def edit_file(path, old_text, new_text):
    return make_exchange("edit_file", "Edited.", path=path, old_text=old_text, new_text=new_text)


def render_request(*exchanges, **options):
    history = [HumanMessage("Rework it."), *[*exchange for exchange in exchanges], AIMessage("Ok.")]
    return compact_after(history, **options).last_request.text


def test_small_edited_file_stays_whole_beside_large_one(make_session):
    small_source = make_source("login", 70)
    large_edits = [
        edit_file("src/routes.py", f"def route_{number}(", f"def path_{number}(")
        for number in range(4)
    ]
    text = render_request(
        read_file("src/auth.py", small_source),
        edit_file("src/auth.py", "value * 69", "None"),
        read_file("src/routes.py", make_source("route", 900)),
        *large_edits,
        make_session=make_session,
    )
    assert small_source.replace("value * 69", "None").strip() in text


def test_large_file_retains_blocks_that_resemble_its_edits(make_session):
    handlers = [
        f"def handle_{name}(request):\n    return legacy_client.send(request, retries=2)\n\n"
        for name in ("refund", "invoice", "receipt")
    ]
    source = "".join(
        make_source(f"part{index}", 300) + handler for index, handler in enumerate(handlers)
    )
    migrated_handler = handlers[0].replace("legacy_client", "gateway")
    text = render_request(
        read_file("src/billing.py", source),
        edit_file("src/billing.py", handlers[0], migrated_handler),
        make_session=make_session,
    )
    for handler in (migrated_handler, *handlers[1:]):
        assert handler.strip() in text
    assert handlers[0].strip() not in text


def test_large_plan_retains_unchecked_tasks_under_their_headings():
    def make_section(number):
        notes = "\n\n".join(f"Background {number}.{index} of the design." for index in range(150))
        return f"## Stage {number}\n\n{notes}\n\n- [ ] Review it\n- [ ] Test it\n"

    plan = "\n".join(map(make_section, range(5)))
    text = render_request(make_exchange("write_file", "Written.", path="PLAN.md", content=plan))
    outline = re.findall(r"^(?:## Stage \d|- \[ \] Review it\n- \[ \] Test it)$", text, re.M)
    assert outline == [
        *(f"## Stage {number}", "- [ ] Review it\n- [ ] Test it") for number in range(5)
    ]


def test_paths_of_calls_and_listings_are_retained():
    listed_paths = [f"src/{name}/models.py" for name in ("cart", "stock", "users", "mail")] * 5
    searched_path = "services/payments/gateway.py"
    text = render_request(
        make_exchange("bash", "\n".join(listed_paths), command="find src -name models.py"),
        make_exchange("bash", "no match", command=f"grep retry {searched_path}"),
    )
    assert [path for path in (*listed_paths, searched_path) if path not in text] == []
