"""Drives headless Chromium over its DevTools pipe, so that it listens on no port."""

import base64
import contextlib
import json
import os
import shutil
import signal
import subprocess

from kvrelay.testing import wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # it will not start as root otherwise
]


class Browser:
    def __init__(self, profile):
        # Chromium reads commands from descriptor 3, and answers on 4.
        shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self._process = subprocess.Popen(
            [*shell, CHROMIUM, *_FLAGS, f"--user-data-dir={profile}", "about:blank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._unread, self._calls = b"", 0
        self.events = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            os.killpg(self._process.pid, signal.SIGKILL)

    def call(self, method, session=None, **params):
        self._calls += 1
        command = {"id": self._calls, "method": method, "params": params}
        command |= {"sessionId": session} if session else {}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._read()).get("id") != self._calls:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _read(self):
        while b"\0" not in self._unread:
            data = self._process.stdout.read1()
            assert data, "Chromium has exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    @contextlib.contextmanager
    def open(self, url):
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        session = self.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        page = Page(self, session)
        for domain in "Runtime", "Log", "Network":
            page.call(f"{domain}.enable")
        page.call("Page.navigate", url=url)
        yield page
        self.call("Target.closeTarget", targetId=target)


class Page:
    def __init__(self, browser, session):
        self._browser, self._session = browser, session

    def call(self, method, **params):
        return self._browser.call(method, self._session, **params)

    def events(self, method):
        own = (e for e in self._browser.events if e.get("sessionId") == self._session)
        return [event["params"] for event in own if event["method"] == method]

    def run(self, script):
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, value="node.textContent"):
        """`value` for each visible node that matches."""
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.run(f"{nodes}.filter(node => node.checkVisibility()).map(node => {value})")

    def wait_for(self, selector, text=""):
        wait_until(lambda: any(text in t for t in self.each(selector)), f"{text!r} in {selector}")

    def log_in(self, key):
        self.wait_for("#key")
        self.each("#key", f"node.value = {json.dumps(key)}")
        self.each("#login button", "node.click()")

    def type(self, selector, text):
        self.each(selector, "node.select() || node.focus()")
        self.call("Input.insertText", text=text)

    def cut_off(self, selector):
        """The text of each node that is partly outside the window, or overflows its own box."""
        hidden = "node.getBoundingClientRect().right > innerWidth"
        clipped = "node.scrollWidth > node.clientWidth + 1"
        texts = self.each(selector, f"{hidden} || {clipped} ? node.textContent : null")
        return [text for text in texts if text is not None]

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)

    def resize(self, width, height, scale=1):
        metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
