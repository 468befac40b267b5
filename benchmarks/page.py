"""How soon a full report page opens, and answers a click: python -m benchmarks.page [RECORDS]

It needs Chromium and playwright. It exits with 1 if a page takes 2 s to open, or 100 ms to answer.
Each time is the browser's own, from the navigation or the click until the next frame is drawn, and
is the median of five fresh loads. In brackets is the processor time of the page's own thread, which
depends less on what else the machine is doing.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hlosum
from benchmarks import timing
from tests.analysis.recordings import recording
from tests.exports import browser

OPEN_MS, CLICK_MS, LOADS = 2000, 100, 5
X = np.linspace(0.5, 1.5, 8, dtype=np.float32)
CLOCK = """
const drawn = (start) => new Promise((resolve) =>
  requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start))));
window.opened = new Promise((resolve) => new MutationObserver(() => resolve(drawn(0)))
  .observe(document, { subtree: true, attributeFilter: ["data-ready"] }));
let start;
addEventListener("pointerup", (event) => (start = event.timeStamp), true);
addEventListener("click", () => (window.answered = drawn(start)));
addEventListener("change", (event) => (window.answered = drawn(event.timeStamp)));
"""
CLICKS = {
    "a row": "#spacer .row >> nth=8",
    "a node": ".node:not([aria-current]) >> nth=0",
    "a plot": "#program-range .plot",
    "a step": "#steps-range .plot",
    "a sort": "[data-sort=min]",
    "a filter": "#show",
}


def layers(x: jax.Array, count: int) -> jax.Array:
    """Chaotic, so that no two records are alike, and every record differs between two runs."""
    for _ in range(count):
        x = jnp.sin(x * x + x + x)
    return x


def looped(x: np.ndarray, records: int) -> hlosum.Trace:
    loop = partial(jax.lax.fori_loop, 0, records // 405, lambda _, x: layers(x, 100))
    return hlosum.trace(lambda x: loop(x))(x)[1]


def stepped(x: Any, records: int, folder: Path) -> Path:
    step = jax.jit(lambda x: layers(x, 250))
    with hlosum.record(folder, level="op"):
        for _ in range(records // 1001):
            x = step(x)
    return folder


def many_steps(records: int) -> hlosum.Trace:
    """As `watch` leaves them."""
    traced = hlosum.trace(lambda x: jnp.cos(layers(x, 2)))
    some = [traced(X + n / 100)[1] for n in range(97)]
    return recording(*((step, some[step % 97]) for step in range(records // 10)))


def pages(records: int, folder: Path) -> Iterator[tuple[str, Any, Any]]:
    loop = looped(X, records)
    yield "one loop", loop, None
    yield "two loops", loop, looped(X + 0.1, records)
    yield (
        "two recordings",
        stepped(X, records, folder / "a"),
        stepped(X + 0.1, records, folder / "b"),
    )
    yield "10 records a step", many_steps(records), None


def timed(chromium: Any, path: Path) -> list[tuple[float, float]]:
    """For the load and for each click: the time that passed, and that of the page's thread."""
    page = chromium.new_page(viewport={"width": 1400, "height": 900})
    page.add_init_script(CLOCK)
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def busy() -> float:
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(1000 * each["value"] for each in metrics if each["name"] == "TaskDuration")

    def click(selector: str) -> tuple[float, float]:
        if not page.is_visible(selector):
            return np.nan, np.nan
        page.focus("#show")
        page.hover(selector)
        page.wait_for_timeout(200)
        before = busy()
        if selector == "#show":
            page.keyboard.press("ArrowDown")
        else:
            page.mouse.down()
            page.mouse.up()
        return page.evaluate("window.answered"), busy() - before

    page.goto(path.as_uri())
    times = [(page.evaluate("window.opened"), busy()), *map(click, CLICKS.values())]
    page.close()
    return times


def main(records: int = 500_000) -> int:
    timing.table("Page", "Export, s", "MB", "Open, ms", *(f"{name}, ms" for name in CLICKS))
    slow = False
    with tempfile.TemporaryDirectory() as folder, browser.chromium() as chromium:
        path = Path(folder, "report.html")
        for name, a, b in pages(records, Path(folder)):
            export = timing.seconds(partial(hlosum.export, a, path, against=b))
            times = np.median([timed(chromium, path) for _ in range(LOADS)], axis=0)
            cells = (f"{wall:.0f} ({own:.0f})" if wall > 0 else "" for wall, own in times)
            timing.row(name, export, path.stat().st_size / 1e6, *cells)
            slow |= times[0, 0] >= OPEN_MS or np.nanmax(times[1:, 0]) >= CLICK_MS
    return int(slow)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
