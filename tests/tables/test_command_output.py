"""Tables and diffs as command-line tools print them."""

import pytest
from support.tool_results import get_rows

sync_only = pytest.mark.parametrize("mode", ["sync"])


def align_rows(rows, gap="   ", justify=str.ljust):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(gap.join(map(justify, row, widths, strict=True)).rstrip() for row in rows)


UNHEALTHY_PODS = {
    41: ("0/1", "CrashLoopBackOff", "17 (2m ago)"),
    97: ("0/1", "CrashLoopBackOff", "9 (40s ago)"),
    150: ("0/1", "Pending", "0"),
    203: ("0/1", "ImagePullBackOff", "0"),
    260: ("0/1", "Pending", "0"),
    301: ("0/1", "Running", "0"),
}
PODS = align_rows(
    [
        ("NAME", "READY", "STATUS", "RESTARTS", "AGE", "NOMINATED NODE"),
        *(
            (
                f"api-{n}-7d9f",
                *UNHEALTHY_PODS.get(n, ("1/1", "Running", "0")),
                f"{n % 9 + 1}d{n % 5}h",
                "<none>",
            )
            for n in range(320)
        ),
    ]
)


@pytest.mark.parametrize("question", ["Is anything unhealthy?", "Are all api pods running?"])
def test_every_unhealthy_pod_is_shown_and_counted(start_with_result, question):
    session = start_with_result(PODS, question, budget=8_000)
    assert "STATUS: Running ×315, CrashLoopBackOff ×2, Pending ×2" in session.excerpt
    assert all(f"api-{n}-7d9f" in session.excerpt for n in UNHEALTHY_PODS)
    sql = "SELECT count(*), sum(restarts), min(\"NOMINATED NODE\") FROM m3 WHERE ready != '1/1'"
    assert session.select_rows(sql) == ["6 | 26 | <none>"]


OUTPUTS = {
    "ps": (
        """\
USER         PID %CPU %MEM    VSZ   RSS TTY      STAT START   TIME COMMAND
root           1  0.0  0.1 167744 11520 ?        Ss   Jan07   0:04 /sbin/init splash
postgres     812  1.5  2.0 21990400 90112 ?      Sl   Jan07  12:40 postgres: writer  process
www-data   14002 12.5  0.3  55280  5632 pts/0    S+   09:14   0:00 nginx -g daemon off;
root          77  0.0  0.0      0     0 ?        I<   Jan07   0:00 [kworker/0:1]
""",
        'SELECT sum("%CPU"), max(vsz), max(command) FROM m3',
        "14 | 21990400 | postgres: writer process",
    ),
    "docker": (
        align_rows(
            [
                ("CONTAINER ID", "IMAGE", "CREATED", "STATUS", "PORTS", "NAMES"),
                ("4c01db0b339c", "redis:7", "2 days ago", "Up 2 days", "80/tcp, 443/tcp", "cache"),
                ("d7886598dbe2", "nginx", "3 days ago", "Exited (1) 2 hours ago", "", "web"),
                ("a1b2c3d4e5f6", "app:1.2", "5 days ago", "Up 5 days", "81/tcp, 444/tcp", "api"),
            ]
        ),
        'SELECT "CONTAINER ID", created, names FROM m3 WHERE ports IS NULL',
        "d7886598dbe2 | 3 days ago | web",
    ),
    "df after a prompt": (
        """\
$ df
Filesystem     1K-blocks    Used Use% Mounted on
/dev/sda1       41152736 9152736  23% /
tmpfs            8192000       0   0% /run
/dev/sdb1      103081248 9308124  91% /srv

exit code 0
""",
        'SELECT "Mounted on" FROM m3 WHERE "Use%" > 90',
        "/srv",
    ),
    "psql": (
        " id |  name  | eur \n----+--------+-----\n  1 | Lee, A | 2.5\n  2 | Bo     |    \n"
        "  3 | Cy     |   4\n(3 rows)\n\n",
        "SELECT count(*), sum(eur), max(name) FROM m3",
        "3 | 6.5 | Lee, A",
    ),
    "mysql": (
        "+----+-----+\n| id | eur |\n+----+-----+\n|  1 |   2 |\n|  2 |   5 |\n|  3 |   9 |\n"
        "+----+-----+\n3 rows in set (0.00 sec)\n",
        "SELECT count(*), sum(eur) FROM m3",
        "3 | 16",
    ),
    "box": (
        "┌────┬─────┐\n│ id │ eur │\n├────┼─────┤\n│ 1  │ 2   │\n│ 2  │ 5   │\n└────┴─────┘\n",
        "SELECT count(*), sum(eur) FROM m3",
        "2 | 7",
    ),
    "data frame": (
        align_rows(
            [
                ("", "city", "unit price"),
                ("0", "New York", "1.5"),
                ("1", "Oslo", "NaN"),
                ("2", "San Jose", "20.25"),
            ],
            "  ",
            str.rjust,
        )
        + "\n\n[3 rows x 2 columns]",
        'SELECT count(*), sum("unit price"), max(city), max("index") FROM m3',
        "3 | 21.75 | San Jose | 2",
    ),
    "pip with colors": (
        "\x1b[1mPackage  Version\x1b[0m\n-------- -------\nnumpy    2.10.0\nruff     0.9.1\n"
        "pytest   2.9.0\n",
        "SELECT package FROM m3 ORDER BY version DESC LIMIT 1",
        "numpy",
    ),
}


@sync_only
@pytest.mark.parametrize("name", OUTPUTS)
def test_printed_table_is_queryable(run_sql, name):
    output, sql, expected_row = OUTPUTS[name]
    assert get_rows(run_sql(sql, output)) == [expected_row]


@sync_only
@pytest.mark.parametrize(
    "text",
    [
        "".join(f"INFO   worker{n}   started\n" for n in range(9)),
        "".join(f"12:00:0{n}  step  {n}\n" for n in range(9)),
        "import os  # files\nimport re  # patterns\nimport io  # streams\nimport gc  # memory\n",
        "".join(f"{n:6}  value_{n} = {n}\n" for n in range(1, 9)),
        "NAME   AGE\napi    1d\nweb    2d\njob    3d\n\nKIND   PORT\nsvc    80\ning    443\n",
        "     a    b\n0    1    2\n1    3    4\n..  ...  ...\n98   5    6\n99   7    8\n",
    ],
    ids=["log", "timed log", "code", "listing", "two tables", "elided data frame"],
)
def test_other_aligned_text_is_not_counted(run_sql, text):
    assert "not a whole table" in run_sql("SELECT count(*) FROM m3", text).text


def make_file_diff(path):
    context = "".join(f" unchanged_line_{k} = compute({k}, {path!r})\n" for k in range(20))
    header = f"diff --git a/{path} b/{path}\nindex 1..2 100644\n--- a/{path}\n+++ b/{path}\n"
    return f"{header}@@ -1,21 +1,22 @@\n{context}--- old comment\n+++ new comment\n+more\n"


OTHER_CHANGES = """\
diff --git a/old auth.py b/old auth.py
deleted file mode 100644
--- a/old auth.py
+++ /dev/null
@@ -1,2 +0,0 @@
-def check():
-    pass
diff --git a/a.py b/lib/b.py
similarity index 100%
rename from a.py
rename to lib/b.py
diff --git a/logo.png b/logo.png
new file mode 100644
Binary files /dev/null and b/logo.png differ
"""


def make_diff(file_count):
    edits = [make_file_diff(f"src/part{n}.py") for n in range(file_count)]
    return "".join([*edits[:12], OTHER_CHANGES, *edits[12:]])


def test_shortened_diff_lists_every_file_with_status_and_line_counts(start_with_result):
    excerpt = start_with_result(make_diff(24), "Review this.", budget=8_000).excerpt
    assert all(f"| modified src/part{n}.py +2 -1\n" in excerpt for n in range(24))
    assert "| deleted old auth.py +0 -2\n| renamed a.py -> lib/b.py +0 -0\n" in excerpt
    assert "| added logo.png binary" in excerpt


def test_diff_with_too_many_files_lists_rare_statuses_first_and_is_queryable(start_with_result):
    session = start_with_result(make_diff(400), budget=8_000)
    assert (
        "400 modified, 1 deleted, 1 renamed, 1 added; +800 -402 lines. The first" in session.excerpt
    )
    assert "| deleted old auth.py" in session.excerpt
    assert session.select_rows("SELECT count(*), sum(added) FROM m3") == ["403 | 800"]
