"""How fast the dashboard is on a large store, and on a run with a large output.

    python -m benchmarks.dashboard [--runs 100000] [--elements 10000000]

Exits 1 if a list takes over 200 ms, or the large run takes over a second to open in Chromium.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from tests import models
from tests.service.dashboard.browser import chromium
from tests.service.dashboard.stored import row, store
from tests.service.server import Server

LIST_MS = 200
OPEN_MS = 1000
REPEATS = 7
COLUMNS = 1000

FILTERS = {
    "all": {},
    "a common name": {"q": "resnet"},
    "a name that no run has": {"q": "absent"},
    "a rare verdict": {"verdict": "inconclusive"},
    "errors": {"status": "failed"},
    "name and verdict": {"q": "bert-17", "verdict": "fail"},
    "one model's history": {"name": "bert-17", "limit": 200},
}
ORDERS = [
    {"sort": key, "order": order}
    for key in ("created", "name", "max_abs_error", "speedup")
    for order in ("asc", "desc")
]

# Runs in the page from its start, and notes when the frame with the element awaited has been painted.
STOPWATCH = """
window.painted = new Promise((resolve) => new MutationObserver((_, observer) => {
  if (!document.querySelector("%s")) return;
  observer.disconnect();
  requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
}).observe(document, {childList: true, subtree: true}));
"""
CLICK = """async (link) => {
  const start = performance.now();
  link.click();
  return (await window.painted) - start;
}"""
HEAT_MAP = ".chart .cell"


def synthetic_rows(count):
    rng = random.Random(0)
    return [
        row(
            f"{rng.choice(['resnet', 'bert', 'ranker', 'unet'])}-{rng.randrange(100)}",
            status=rng.choices(["done", "failed"], [97, 3])[0],
            verdict=rng.choices(["pass", "fail", "inconclusive"], [950, 49, 1])[0],
            error=10 ** rng.uniform(-8, -2),
            ms=rng.uniform(0.5, 3),
        )
        for _ in range(count)
    ]


def list_ms(server, query):
    """The median time of the first page or of the second, whichever is slower."""

    def timed(params):
        started = time.perf_counter()
        page = server.client.get("/v1/runs", params=params).raise_for_status().json()
        return 1000 * (time.perf_counter() - started), page["next"]

    firsts, cursors = zip(*(timed(query) for _ in range(REPEATS)), strict=True)
    seconds = [timed(query | {"cursor": cursor})[0] if cursor else 0 for cursor in cursors]
    return max(statistics.median(firsts), statistics.median(seconds))


def open_ms(browser, address, selector):
    """From the start of navigation until `selector` is painted, with an empty browser cache each time."""
    times = []
    for _ in range(REPEATS):
        page = browser.new_page()
        page.add_init_script(STOPWATCH % selector)
        page.goto(address)
        page.wait_for_selector(selector)
        times.append(page.evaluate("window.painted"))
        page.close()
    return statistics.median(times)


def click_ms(browser, address, run, selector):
    """From a click on the run in the list until `selector` is painted."""
    times = []
    for _ in range(REPEATS):
        page = browser.new_page()
        page.add_init_script(STOPWATCH % selector)
        page.goto(address)
        times.append(page.locator(f"a[href='/runs/{run}']").evaluate(CLICK))
        page.close()
    return statistics.median(times)


def large_run(server, folder, elements):
    """An outer product, so that the upload is small and only the output is large."""
    torch.manual_seed(0)
    args = torch.randn(elements // COLUMNS, 1), torch.randn(1, COLUMNS)
    file = models.save(models.Fn(lambda column, line: (column * line).tanh()), args, folder / "large.pt2")
    return server.post(file, timing_budget_s=0.5).raise_for_status().json()["id"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--elements", type=int, default=10_000_000)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store(folder / "data", synthetic_rows(args.runs))
        with Server(folder / "data") as server, chromium() as browser:
            run = large_run(server, folder, args.elements)
            results = [
                (f"List, {label}", max(list_ms(server, query | order) for order in ORDERS), LIST_MS)
                for label, query in FILTERS.items()
            ]
            results += [
                ("Page of runs, empty cache", open_ms(browser, server.url, "tbody tr"), OPEN_MS),
                ("Large run, from the list", click_ms(browser, server.url, run, HEAT_MAP), OPEN_MS),
                ("Large run, empty cache", open_ms(browser, f"{server.url}/runs/{run}", HEAT_MAP), OPEN_MS),
            ]

    print(f"{args.runs:,} stored runs; an output of {args.elements:,} elements.")
    print(f"Medians of {REPEATS}; each list in the slowest of its {len(ORDERS)} orders.")
    for label, ms, limit in results:
        print(f"{label:<32}{ms:8.1f} ms  {'under' if ms < limit else 'OVER'} {limit}")
    return int(any(ms >= limit for _, ms, limit in results))


if __name__ == "__main__":
    sys.exit(main())
