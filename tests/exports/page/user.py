"""What someone does with a page, and reads from it. Nothing here looks at its scripts' state."""

import math
import re
from typing import NamedTuple

import numpy as np

import hlosum

_READY = """async () => {
  for (let n = 0; n < 1000 && !document.querySelector("[data-ready]"); n++) {
    await new Promise((resolve) => setTimeout(resolve, 10));
  }
  return document.querySelector("[data-ready]") !== null;
}"""
_BOX = """async (selector, text) => {
  const all = () => [...document.querySelectorAll(selector)];
  const find = () => all().find((x) => x.textContent.includes(text));
  const { top, bottom } = find().getBoundingClientRect();
  if (top < 70 || bottom > innerHeight) find().scrollIntoView({ block: "center" });
  await new Promise(requestAnimationFrame);
  const { x, y, width, height } = find().getBoundingClientRect();
  return [x, y, width, height];
}"""
_TABLE = """(most) => {
  const viewport = document.querySelector("#viewport"), before = viewport.scrollTop, rows = [];
  const scroll = (top) => ((viewport.scrollTop = top), viewport.dispatchEvent(new Event("scroll")));
  const lines = (cell) => [...cell.children].map((line) => line.textContent);
  for (let top = 0; top < viewport.scrollHeight && rows.length <= most; top += 300) {
    scroll(top);
    for (const row of viewport.querySelectorAll(".row")) {
      rows[row.ariaRowIndex - 2] = [...row.children].map(lines);
    }
  }
  scroll(before);
  return rows.slice(0, most);
}"""
_PLOT = """(plot) => {
  const all = (selector) => [...document.querySelectorAll(`${plot} ${selector}`)];
  const labels = (axis) => all(`text.${axis}`).map((x) => [x.textContent, +x.getAttribute(axis)]);
  const paths = all("path.fill").map((x) => [x.getAttribute("class"), x.getAttribute("d")]);
  return [labels("x"), labels("y"), paths];
}"""


class Bar(NamedTuple):
    at: int
    """The step or the record, by the labels under it."""
    low: float
    high: float


class Plot:
    """Its bars, read against its labels as one would with a ruler."""

    def __init__(self, xs, ys, paths):
        self.labels = [int(text.replace(",", "")) for text, _ in xs]
        self._xs, self._paths = [x for _, x in xs], paths
        self._ticks = sorted((y, float(text)) for text, y in ys)

    def x(self, item):
        return np.polyval(np.polyfit(self.labels, self._xs, 1), item)

    def _item(self, x):
        return round(np.polyval(np.polyfit(self._xs, self.labels, 1), x))

    def _value(self, y):
        n = np.clip(np.searchsorted([at for at, _ in self._ticks], y), 1, len(self._ticks) - 1)
        (top, upper), (bottom, lower) = self._ticks[n - 1 : n + 1]
        share = (y - top) / (bottom - top)
        return (
            upper * (lower / upper) ** share if upper * lower else upper + share * (lower - upper)
        )

    def _boxes(self, kind):
        for classes, path in self._paths:
            if set(kind.split()) <= set(classes.split()):
                for box in re.findall(r"M(\S+) ([^h]+)h([^v]+)v([^h]+)h", path):
                    x, top, width, height = map(float, box)
                    yield self._item(x + width / 2), top, top + height

    def bars(self, kind):
        """A bar overshoots its values by 1.25 pixels, so that a single value shows."""
        boxes = self._boxes(f"span {kind}")
        return [Bar(at, self._value(y1 - 1.25), self._value(y0 + 1.25)) for at, y0, y1 in boxes]

    def marked(self, kind):
        return sorted({at for at, _, _ in self._boxes(kind)})


class User:
    def __init__(self, driver, folder):
        self._driver, self._folder, self._pages = driver, folder, 0

    def open(self, subject, **keywords):
        self._pages += 1
        hlosum.export(subject, path := self._folder / f"{self._pages}.html", **keywords)
        self._load(path.as_uri())

    def visit(self, address):
        """As in a new tab."""
        self._driver.visit("about:blank")
        self._load(address)

    def _load(self, address):
        self._driver.visit(address)
        assert self._driver.evaluate(_READY), self._driver.faults()

    def reload(self):
        self._driver.reload()
        assert self._driver.evaluate(_READY)

    def back(self):
        self._driver.back()
        self._driver.evaluate("() => new Promise(requestAnimationFrame)")

    def _point(self, selector, text="", x=None, y=None):
        left, top, width, height = self._driver.evaluate(_BOX, selector, text)
        assert width and height, f"{selector} is hidden"
        x, y = width / 2 if x is None else x, height / 2 if y is None else y
        return math.floor(left + x), math.floor(top + y)

    def click(self, selector, text="", **where):
        point = self._point(selector, text, **where)
        self._driver.drag(point, point)

    def click_at(self, plot, item):
        self.click(f"{plot} .plot", x=self.plot(plot).x(item))

    def drag(self, plot, first, last):
        xs = map(self.plot(plot).x, (first, last))
        self._driver.drag(*(self._point(f"{plot} .plot", x=x) for x in xs))

    def tip(self, selector, **where):
        x, y = self._point(selector, **where)
        for point in ((x, y + 1), (x, y)):
            self._driver.hover(point)
        return self.text("#tip")

    def tip_at(self, plot, item):
        return self.tip(f"{plot} .plot", x=self.plot(plot).x(item))

    def press(self, *keys):
        for key in keys:
            self._driver.press(key)

    def tab_to(self, selector):
        for _ in range(80):
            if self.has_focus(selector):
                return
            self.press("Tab")
        raise AssertionError(f"Tab does not reach {selector}")

    def choose(self, selector, value):
        self._driver.choose(selector, str(value))

    def search(self, text):
        """How many rows it finds."""
        self._driver.fill("#search", text)
        return self.count

    def go_to_step(self, step):
        self._driver.fill("#step", str(step))
        self.press("Enter")

    def _read(self, selector, expression):
        script = f"(s) => [...document.querySelectorAll(s)].map((x) => {expression})"
        return self._driver.evaluate(script, selector)

    def texts(self, selector):
        """Of the elements that are shown."""
        found = self._read(selector, "x.checkVisibility() ? x.innerText ?? x.textContent : null")
        return [text for text in found if text is not None]

    def text(self, selector):
        (found,) = self.texts(selector)
        return found

    def value(self, selector):
        return self._read(selector, "x.value")[0]

    def has_focus(self, selector):
        return any(self._read(selector, "x === document.activeElement"))

    def plot(self, selector):
        return Plot(*self._driver.evaluate(_PLOT, selector))

    def colour(self, x, y):
        """Of a cell of the heat map."""
        return self._read(
            "#heat canvas", f"[...x.getContext('2d').getImageData({x}, {y}, 1, 1).data]"
        )[0]

    @property
    def address(self):
        return self._driver.evaluate("() => location.href")

    @property
    def count(self):
        return int(self.text("#count").split()[0].replace(",", ""))

    @property
    def filters(self):
        """Each filter's count, by its label."""
        found = (re.fullmatch(r"(.*) \((.*)\)", x) for x in self._read("#show option", "x.text"))
        return {each[1]: int(each[2].replace(",", "")) for each in found}

    def table(self, most=10**6):
        """Scrolls through the rows. A cell is its lines: one, or one for each run."""
        names = [text.rstrip("↑↓") for text in self._read("#head > *", "x.textContent")]
        return [dict(zip(names, row, strict=True)) for row in self._driver.evaluate(_TABLE, most)]

    @property
    def selected(self):
        """What the toolbar names."""
        return self.text("#chosen")

    @property
    def details(self):
        """For each run, the selected record's values."""
        names = self.texts("#details th[scope]")
        names = [name for name in names if name not in ("device", "run")]
        cells = "[...x.querySelectorAll('td')].map((cell) => cell.textContent)"
        rows = self._read("#details tr.selected", cells)
        return [dict(zip(names, row, strict=False)) for row in rows]

    def nodes(self, layer):
        """The texts of the dataflow's records, `layer` ops downstream of the selected one."""
        return self.texts(f'#graph [data-at^="{layer}:"]')
