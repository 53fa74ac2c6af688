"""The questions of `sql_questions.py`. Their answers are computed without the library or SQL."""

import csv
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from itertools import batched
from operator import itemgetter
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

type Record = dict[str, Any]

PAGE_SIZE = 1_200


class Question(NamedTuple):
    text: str
    expected_rows: list[tuple[object, ...]]


class Thread(NamedTuple):
    results: dict[str, str]
    """The text of each result, by the name of its tool."""
    questions: list[Question]


def make_questions(answers: dict[str, Any]) -> list[Question]:
    """Return the questions in `answers`. An answer is a value, a tuple, or a list of either."""
    questions = []
    for text, answer in answers.items():
        rows = answer if isinstance(answer, list) else [answer]
        assert rows, text
        questions.append(
            Question(text, [row if isinstance(row, tuple) else (row,) for row in rows])
        )
    return questions


def select_top(scores: Iterable[tuple[Any, Any]], count: int = 1) -> list[tuple[Any, Any]]:
    """Return the `count` pairs with the highest second item. A tie at the cutoff is an error."""
    ranked = sorted(scores, key=itemgetter(1), reverse=True)
    assert len(ranked) == count or ranked[count - 1][1] != ranked[count][1], ranked[: count + 1]
    return ranked[:count]


def group_values(
    records: Iterable[Record], key: str, value: str, aggregate: Callable[[list[Any]], Any]
) -> list[tuple[Any, Any]]:
    """Return each `key` with the `aggregate` of the non-null `value` fields of its records."""
    groups = defaultdict(list)
    for record in records:
        if record[value] is not None:
            groups[record[key]].append(record[value])
    return [(name, aggregate(values)) for name, values in groups.items()]


def count_values(records: Iterable[Record], key: str) -> list[tuple[Any, int]]:
    return group_values(records, key, key, len)


def get_values(records: Iterable[Record], key: str) -> list[Any]:
    return [record[key] for record in records if record[key] is not None]


def read_earthquakes(text: str) -> list[Record]:
    quakes = []
    for feature in json.loads(text)["features"]:
        quake = feature["properties"] | {"id": feature["id"]}
        quake["lon"], quake["lat"], quake["depth"] = feature["geometry"]["coordinates"]
        quake["day"] = str(datetime.fromtimestamp(quake["time"] / 1_000, UTC).date())
        quakes.append(quake)
    return quakes


def build_earthquake_questions(quakes: list[Record]) -> list[Question]:
    return make_questions(
        {
            "How many events have a magnitude of at least 4.5?": sum(
                q["mag"] >= 4.5 for q in quakes
            ),
            "What is the median magnitude?": float(median(get_values(quakes, "mag"))),
            "What is the mean magnitude for each event type?": group_values(
                quakes, "type", "mag", mean
            ),
            "Which three networks reported the most events, and how many each?": select_top(
                count_values(quakes, "net"), 3
            ),
            "How many events were there on each UTC day (YYYY-MM-DD)?": count_values(quakes, "day"),
            "Give the place and depth (the third coordinate) of the deepest event.": select_top(
                (q["place"], q["depth"]) for q in quakes
            ),
            "How many events have a southern latitude (the second coordinate)?": sum(
                q["lat"] < 0 for q in quakes
            ),
            "What percentage of the events have been reviewed?": 100
            * mean(q["status"] == "reviewed" for q in quakes),
            "How many events were updated more than 24 hours after they occurred?": sum(
                q["updated"] - q["time"] > 86_400_000 for q in quakes
            ),
            "What are the ids of the events with the tsunami flag?": [
                q["id"] for q in quakes if q["tsunami"]
            ],
            "How many events have no station count (nst)?": sum(q["nst"] is None for q in quakes),
            "How many felt reports are there in total for places that end in Alaska?": sum(
                q["felt"] or 0 for q in quakes if q["place"].endswith("Alaska")
            ),
            "How many events have shakemap among their product types?": sum(
                "shakemap" in q["types"].split(",") for q in quakes
            ),
            "What is the mean cdi, weighted by the number of felt reports?": sum(
                q["cdi"] * q["felt"] for q in quakes if q["felt"]
            )
            / sum(get_values(quakes, "felt")),
            "What is the highest magnitude for each of the magnitude types mb, md and mww?": [
                pair
                for pair in group_values(quakes, "magType", "mag", max)
                if pair[0] in ("mb", "md", "mww")
            ],
            "What is the mean depth (the third coordinate) at magnitude 5 or more?": mean(
                q["depth"] for q in quakes if q["mag"] >= 5
            ),
            "How many events have a cdi that is higher than their mmi?": sum(
                None not in (q["cdi"], q["mmi"]) and q["cdi"] > q["mmi"] for q in quakes
            ),
            "How many events are not of the type earthquake?": sum(
                q["type"] != "earthquake" for q in quakes
            ),
        }
    )


def build_airport_questions(airports: list[Record]) -> list[Question]:
    states = {a["iata"]: a["state"] for a in airports}
    texas = [a for a in airports if a["state"] == "TX"]
    city_counts = Counter((a["city"], a["state"]) for a in airports)
    mean_latitude = mean(get_values(airports, "latitude"))
    return make_questions(
        {
            "Which four states have the most airports, and how many each?": select_top(
                count_values(airports, "state"), 4
            ),
            "How many airports are in Oregon, Washington or Idaho?": sum(
                a["state"] in ("OR", "WA", "ID") for a in airports
            ),
            "Give the code and latitude of the northernmost airport in Texas.": select_top(
                (a["iata"], a["latitude"]) for a in texas
            ),
            "How many airports have Municipal in their name?": sum(
                "municipal" in a["name"].lower() for a in airports
            ),
            "What is the median longitude of California's airports?": median(
                a["longitude"] for a in airports if a["state"] == "CA"
            ),
            "How many different cities in Texas have an airport?": len({a["city"] for a in texas}),
            "What are the names of the airports outside the USA?": [
                a["name"] for a in airports if a["country"] != "USA"
            ],
            "How many airports lie north of the mean latitude of all airports?": sum(
                a["latitude"] > mean_latitude for a in airports
            ),
            "How many airport codes start with a digit?": sum(
                a["iata"][0].isdigit() for a in airports
            ),
            "Which state spans the most degrees of latitude between its airports, and how many? "
            "Ignore the state NA.": select_top(
                group_values(
                    (a for a in airports if a["state"] != "NA"),
                    "state",
                    "latitude",
                    lambda values: max(values) - min(values),
                )
            ),
            "How many other airports are in the same state as ORD?": sum(
                a["state"] == states["ORD"] for a in airports
            )
            - 1,
            "How many city and state pairs have exactly three airports?": list(
                city_counts.values()
            ).count(3),
            "What is the name of the airport with the code 0E0?": [
                a["name"] for a in airports if a["iata"] == "0E0"
            ],
        }
    )


def build_attraction_questions(sights: list[Record]) -> list[Question]:
    ratings = {s["名称"]: s["评分"] for s in sights}
    prices = {s["名称"]: s["门票"] for s in sights}
    (palace,) = (s for s in sights if s["名称"] == "故宫")
    restaurant_counts = Counter([*s["周边餐馆"] for s in sights])
    return make_questions(
        {
            "How many attractions are free (a ticket price of 0)?": get_values(
                sights, "门票"
            ).count(0),
            "收费景点的平均门票是多少?": float(mean(filter(None, get_values(sights, "门票")))),
            "How many attractions have no rating?": sum(s["评分"] is None for s in sights),
            "What is the median rating?": median(get_values(sights, "评分")),
            "Which three subway stations serve the most attractions, and how many?": select_top(
                count_values(sights, "地铁"), 3
            ),
            "海淀区有多少个景点?(按地址)": sum("海淀区" in s["地址"] for s in sights),
            "Which two restaurants are listed as nearby most often, and how often?": select_top(
                restaurant_counts.items(), 2
            ),
            "How many attractions list no nearby hotel?": sum(not s["周边酒店"] for s in sights),
            "How many different hotels are listed?": len({*s["周边酒店"] for s in sights}),
            "What do tickets for the nearby attractions that 故宫 lists cost in total?": sum(
                prices.get(name) or 0 for name in palace["周边景点"]
            ),
            "How many attractions have a higher rating than 颐和园?": sum(
                rating > ratings["颐和园"] for rating in get_values(sights, "评分")
            ),
            "What is the mean number of nearby restaurants, over all attractions?": mean(
                len(s["周边餐馆"]) for s in sights
            ),
            "How many attractions that list 天坛 as nearby are rated 4.5 or more?": sum(
                "天坛" in s["周边景点"] and (s["评分"] or 0) >= 4.5 for s in sights
            ),
        }
    )


def build_issue_questions(issues: list[Record]) -> list[Question]:
    cutoff = datetime(2017, 10, 10, 15, tzinfo=UTC)
    return make_questions(
        {
            "How many issues are open and not locked?": sum(
                i["state"] == "open" and not i["locked"] for i in issues
            ),
            "How many comments do the issues with an even number have in total?": sum(
                i["comments"] for i in issues if i["number"] % 2 == 0
            ),
            "How many issues has each user login opened?": list(
                Counter(i["user"]["login"] for i in issues).items()
            ),
            "How many issues were created after 15:00 UTC on 10 October 2017?": sum(
                datetime.fromisoformat(i["created_at"]) > cutoff for i in issues
            ),
            "How many issues have neither an assignee nor a label?": sum(
                not i["assignee"] and not i["labels"] for i in issues
            ),
            "What is the total of comments and +1 reactions over all issues?": sum(
                i["comments"] + i["reactions"]["+1"] for i in issues
            ),
            "What are the titles of the three issues with the highest numbers?": [
                title for title, _ in select_top(((i["title"], i["number"]) for i in issues), 3)
            ],
        }
    )


def build_page_questions(airports: list[Record]) -> list[Question]:
    pages = [set(get_values(page, "state")) for page in batched(airports, PAGE_SIZE, strict=False)]
    return make_questions(
        {
            "How many airports are in Florida, over all pages?": sum(
                a["state"] == "FL" for a in airports
            ),
            "What is the mean latitude of all the airports in Alaska?": mean(
                a["latitude"] for a in airports if a["state"] == "AK"
            ),
            "Give the code and longitude of the easternmost airport in Maine.": select_top(
                (a["iata"], a["longitude"]) for a in airports if a["state"] == "ME"
            ),
            "How many different state values are there in all?": len(set.union(*pages)),
            "How many state values occur on all three pages?": len(set.intersection(*pages)),
        }
    )


def build_join_questions(quakes: list[Record], airports: list[Record]) -> list[Question]:
    strongest = max(quakes, key=itemgetter("mag"))
    (anchorage,) = (a for a in airports if a["iata"] == "ANC")
    hawaii_latitudes = [a["latitude"] for a in airports if a["state"] == "HI"]

    def is_near(quake: Record, airport: Record) -> bool:
        return (
            max(abs(quake["lat"] - airport["latitude"]), abs(quake["lon"] - airport["longitude"]))
            <= 1
        )

    return make_questions(
        {
            "How many events lie within 1 degree of the airport ANC in both latitude and "
            "longitude? The coordinates are longitude, latitude and depth.": sum(
                is_near(q, anchorage) for q in quakes
            ),
            "How many airports lie south of the strongest event?": sum(
                a["latitude"] < strongest["lat"] for a in airports
            ),
            "How many events lie within the range of latitudes of Hawaii's airports?": sum(
                min(hawaii_latitudes) <= q["lat"] <= max(hawaii_latitudes) for q in quakes
            ),
            "What is the ratio of events whose place ends in ', CA' to airports in CA?": sum(
                q["place"].endswith(", CA") for q in quakes
            )
            / sum(a["state"] == "CA" for a in airports),
        }
    )


def build_threads(data_directory: Path) -> list[Thread]:
    """Return the threads, with 60 questions in all, for the files in `data_directory`."""
    quake_text, airport_text, sight_text, issue_text = (
        (data_directory / name).read_text(encoding="utf-8")
        for name in (
            "usgs_earthquakes.json",
            "faa_airports.csv",
            "crosswoz_attractions_zh.json",
            "github_issues.json",
        )
    )
    quakes = read_earthquakes(quake_text)
    airports = [
        row | {"latitude": float(row["latitude"]), "longitude": float(row["longitude"])}
        for row in csv.DictReader(airport_text.splitlines())
    ]
    sights = [record for _, record in json.loads(sight_text)]
    pages = {
        f"get_airports_page_{number}": json.dumps({"page": number, "airports": page})
        for number, page in enumerate(batched(airports, PAGE_SIZE, strict=False), 1)
    }
    quake_result = {"get_earthquakes": quake_text}
    airport_result = {"get_airports": airport_text}
    return [
        Thread(quake_result, build_earthquake_questions(quakes)),
        Thread(airport_result, build_airport_questions(airports)),
        Thread({"get_attractions": sight_text}, build_attraction_questions(sights)),
        Thread({"get_issues": issue_text}, build_issue_questions(json.loads(issue_text))),
        Thread(pages, build_page_questions(airports)),
        Thread(quake_result | airport_result, build_join_questions(quakes, airports)),
    ]
