"""The few things that a browser must do for `User`, in Chromium and in Firefox."""

import contextlib
import shutil
import subprocess
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from subprocess import DEVNULL

import pytest

from tests.exports import browser

WIDTH, HEIGHT = 1400, 900
in_firefox_too = pytest.mark.parametrize("driver", ["chromium", "firefox"], indirect=True)
_PREFERENCES = """
user_pref("marionette.port", 0);
user_pref("network.dns.disabled", true);
user_pref("network.proxy.type", 0);
user_pref("fission.autostart", false);
"""


class Chromium:
    def __init__(self, page):
        self._page, self._faults = page, []
        for event in ("pageerror", "dialog"):
            page.on(event, lambda what: self._faults.append(what))
        page.on("console", lambda said: said.type != "error" or self._faults.append(said))
        page.on("request", lambda r: r.url.startswith("file:") or self._faults.append(r))
        self.visit, self.reload, self.back = page.goto, page.reload, page.go_back

    @classmethod
    @contextlib.contextmanager
    def running(cls):
        with browser.chromium() as chromium:
            yield cls(chromium.new_page(viewport={"width": WIDTH, "height": HEIGHT}))

    def evaluate(self, function, *arguments):
        return self._page.evaluate(f"(all) => ({function})(...all)", list(arguments))

    def hover(self, point):
        self._page.mouse.move(*point)

    def drag(self, start, end):
        self.hover(start)
        self._page.mouse.down()
        self.hover(end)
        self._page.mouse.up()

    def press(self, key):
        self._page.keyboard.press(key)

    def fill(self, selector, text):
        self._page.fill(selector, text)

    def choose(self, selector, value):
        self._page.select_option(selector, value)

    def faults(self):
        """Script errors, dialogs and requests, since the last call."""
        found, self._faults = self._faults, []
        return found


class Firefox:
    """Through Marionette, which is built into Firefox, so there is no driver to download."""

    def __init__(self, client, keys):
        self._client, self._keys, self._faults = client, keys, []
        self.visit = partial(self._load, client.navigate)
        self.reload, self.back = partial(self._load, client.refresh), client.go_back

    @classmethod
    @contextlib.contextmanager
    def running(cls):
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            api = pytest.importorskip("marionette_driver")
        if not (path := shutil.which("firefox-esr") or shutil.which("firefox")):
            pytest.skip("needs Firefox")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            Path(folder, "user.js").write_text(_PREFERENCES)
            command = [path, "--headless", "--marionette", "--no-remote", "--profile", folder]
            with subprocess.Popen(command, stdout=DEVNULL, stderr=DEVNULL) as process:
                try:
                    client = api.marionette.Marionette(port=_port(Path(folder), process))
                    client.start_session()
                    client.set_window_rect(width=WIDTH, height=HEIGHT)
                    yield cls(client, api.keys.Keys)
                    client.delete_session()
                finally:
                    process.terminate()

    def evaluate(self, function, *arguments):
        script = f"return ({function})(...arguments)"
        return self._client.execute_script(script, arguments, sandbox=None)

    def _load(self, how, *arguments):
        self._faults = self.faults()
        how(*arguments)
        self.evaluate("() => { window.faults = []; window.onerror = (x) => faults.push(x); }")

    def _mouse(self):
        return self._client.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})

    def hover(self, point):
        self._mouse().pointer_move(*point).perform()

    def drag(self, start, end):
        self._mouse().pointer_move(*start).pointer_down().pointer_move(*end).pointer_up().perform()

    def press(self, key):
        key = getattr(self._keys, key.upper().replace("ARROW", "ARROW_"), key)
        self._client.actions.sequence("key", "keyboard").send_keys(key).perform()

    def fill(self, selector, text):
        self.evaluate("(s) => document.querySelector(s).focus()", selector)
        self.evaluate("() => document.activeElement.select()")
        self.evaluate("(text) => document.execCommand('insertText', false, text)", text)

    def choose(self, selector, value):
        self._client.find_element("css selector", f'{selector} [value="{value}"]').click()

    def faults(self):
        """Script errors since the last call. One during the load leaves the page never ready."""
        found = self._faults + self.evaluate("() => window.faults?.splice(0) ?? []")
        self._faults = []
        return found


def _port(profile, process):
    """Firefox picks a free one, and writes it down."""
    for _ in range(1200):
        assert process.poll() is None, "Firefox ended"
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int((profile / "MarionetteActivePort").read_text())
        time.sleep(0.1)
    raise TimeoutError("Firefox did not start")
