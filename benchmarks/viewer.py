"""The viewer on an index of a million rows: every page of it, queries, and turning pages and editing in Chromium."""

import http.client
import json
import os
import random
import runpy
import shutil
import statistics
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

from common import arguments, memory_mb, print_table, synthetic_lake

TURNS = 11
# What the page asks for, and the same rows in plain SQL.
QUERIES = {
    "all rows": ({}, "ORDER BY id"),
    "a condition": ({"sql": "score >= 5"}, "WHERE score >= 5 ORDER BY id"),
    "a word in the search box": (
        {"search": "ee"},
        "WHERE caption ILIKE '%ee%' OR caption_long ILIKE '%ee%' ORDER BY id",
    ),
    "sorted by score": ({"sort": "score", "descending": 1}, "ORDER BY score DESC, id"),
}
# Notes how long after the next key press a frame has been painted in which an expression has another value.
WATCH_FOR_CHANGE = """
    const before = CHANGE;
    window.shownAfter = null;
    addEventListener("keydown", ({ timeStamp }) => {
      const painted = () => (window.shownAfter = performance.now() - timeStamp);
      const look = () => (CHANGE === before ? requestAnimationFrame(look) : setTimeout(painted));
      requestAnimationFrame(look);
    }, { once: true, capture: true });
"""
REJECTED = "document.querySelectorAll('.tile.rejected').length"
OPEN_CAPTION = "document.querySelector('#fields textarea').value"
LAST_CAPTION = "document.querySelector('.tile:last-child p').textContent"


def timed(work, *arguments, **options):
    started = time.perf_counter()
    answer = work(*arguments, **options)
    return (time.perf_counter() - started) * 1000, answer


def measure_queries(ask, lake):
    import duckdb

    index, rows = f"read_parquet('{lake}/index/*.parquet', union_by_name = true)", []
    with duckdb.connect() as db:
        for name, (fields, plain) in QUERIES.items():
            first, answer = timed(ask, "/page", **fields)
            pages = random.Random(0).choices(range(1, answer["pages"] + 1), k=TURNS)
            later = statistics.median(timed(ask, "/page", page=page, **fields)[0] for page in pages)
            middle = answer["pages"] // 2
            offset, expected = timed(
                lambda sql: db.sql(sql).fetchall(),
                f"SELECT id, media, caption FROM {index} {plain} LIMIT 100 OFFSET {middle * 100}",
            )
            shown = ask("/page", page=middle + 1, **fields)["samples"]
            assert [sample["id"] for sample in shown] == [row[0] for row in expected]
            histograms = "" if "sort" in fields else timed(ask, "/histograms", **fields)[0]
            rows.append([name, f"{answer['count']:,}", first, later, offset, offset / later, histograms])
    header = ["query", "rows", "first page, ms", "any later page, ms", "DuckDB with OFFSET, ms", "ratio"]
    print_table([*header, "histograms, ms"], rows)


def walk(ask):
    """Every page, checking that the ids rise and so that none comes twice."""
    seen, last = 0, ""
    for page in range(ask("/page")["pages"]):
        ids = [last, *(sample["id"] for sample in ask("/page", page=page + 1)["samples"])]
        assert ids == sorted(set(ids))
        seen, last = seen + len(ids) - 1, ids[-1]
    return seen


def turn_pages_in_chromium(url, pages):
    """Until the pictures in view have come. None without a browser."""
    tools = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent.parent / "tools/browsers.py")))
    if not tools.find("chromium"):
        return None
    with tools.browser("chromium") as browser:
        browser.get(f"{url}&page={max(1, pages - TURNS)}")
        tools.settle(browser)

        def turn():
            browser.execute_script("document.getElementById('next-page').click()")
            tools.settle(browser)

        return statistics.median(timed(turn)[0] for _ in range(TURNS))


def measure_edits(original, folder):
    """On a copy of the lake: from each key press to the next painted frame that has the edit, and on to the commit."""
    from selenium.webdriver import ActionChains, Keys

    import packlake
    from packlake._view.server import serving

    tools = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent.parent / "tools/browsers.py")))
    if not tools.find("chromium"):
        return
    shutil.rmtree(folder, ignore_errors=True)
    lake, rows = packlake.open(shutil.copytree(original, folder, copy_function=os.link)), []
    with serving(folder, port=0, edit=True) as server, tools.browser("chromium") as browser:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def press(*keys):
            ActionChains(browser, duration=0).send_keys(*keys).perform()

        def shown(key, change):
            browser.execute_script(WATCH_FOR_CHANGE.replace("CHANGE", change))
            press(key)
            return tools.until(browser, "window.shownAfter")

        def begin_saving():
            ActionChains(browser, duration=0).key_down(Keys.CONTROL).send_keys("s").key_up(Keys.CONTROL).perform()

        def reject_while_saving():
            press("x")
            begin_saving()
            return [shown("x", REJECTED) for _ in range(19)]

        def save():
            begin_saving()
            tools.until(browser, "document.querySelector('#toolbar .saved').dataset.state === 'saved'", 600)

        def report(name, presses):
            version, times = lake.version, presses()
            saving = timed(save)[0]
            rows.append([name, len(times), statistics.median(times), max(times), saving, lake.version - version])

        def edit_caption():
            press(", a tag")
            return shown(Keys.ENTER, OPEN_CAPTION)

        browser.get(f"{server.url}&page=50")
        tools.until(browser, "document.querySelector('.tile')", 600)
        tools.settle(browser)
        press(Keys.RIGHT)
        report("reject", lambda: [shown("x", REJECTED) for _ in range(20)])
        report("reject, while a commit is written", reject_while_saving)
        report("undo", lambda: [shown("u", REJECTED) for _ in range(10)])
        press("e")
        report("caption, and on to the next", lambda: [edit_caption() for _ in range(20)])
        press(Keys.ESCAPE, "t", "ohwx")
        examples = timed(tools.until, browser, "document.querySelector('.preview ins')", 600)[0]
        count = examples + timed(tools.until, browser, "!document.querySelector('#retag .primary').disabled", 600)[0]
        report("a tag for all rows", lambda: [shown(Keys.ENTER, LAST_CAPTION)])
        assert not len(lake.select("caption NOT LIKE '%ohwx'"))
        report("undo that", lambda: [shown("u", LAST_CAPTION)])
        assert len(lake.diff(packlake.open(original).version)) == 30 + 20
        server.shutdown()
    shutil.rmtree(folder)
    print_table(["edit", "presses", "shown, median ms", "slowest ms", "saving the rest, ms", "versions"], rows)
    print_table(["before the tag for all rows", "ms"], [["examples", examples], ["the count", count]])


def main():
    options = arguments(__doc__, rows=1_000_000)
    lake = options.work / f"index-{options.rows}"
    lake = lake if lake.exists() else synthetic_lake(lake, options.rows)
    os.environ["PACKLAKE_CACHE"] = cache = str(options.work / "viewer-cache")
    shutil.rmtree(cache, ignore_errors=True)
    import packlake
    from packlake._view.server import serving

    with serving(lake, port=0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        connection = http.client.HTTPConnection(*server.server_address)
        version = packlake.open(lake).version

        def ask(path, **fields):
            connection.request("GET", f"{path}?{urlencode({'version': version, 'token': server.token, **fields})}")
            return json.load(connection.getresponse())

        ask("/lake")
        measure_queries(ask, lake)
        before = memory_mb()
        walked, seen = timed(walk, ask)
        assert seen == ask("/page")["total"]
        grown = memory_mb() - before
        turn = turn_pages_in_chromium(server.url, ask("/page")["pages"])
        server.shutdown()
    summary = timed(packlake.open(lake)._repr_html_)[0]
    measure_edits(lake, options.work / "viewer-edited")
    shutil.rmtree(cache)
    print_table(
        ["", ""],
        [
            [f"all {seen:,} rows, page by page, s", walked / 1000],
            ["private memory gained by that, MB", grown],
            ["turning a page in Chromium, with its pictures, ms", turn or "no browser"],
            ["the lake's summary in a notebook, ms", summary],
        ],
    )


if __name__ == "__main__":
    main()
