"""Drives a headless Firefox, over WebDriver, that can reach nothing but loopback."""

import base64
import contextlib
import os
import socket
import sys
from pathlib import Path

from support import fetch_json, free_port, running, wait_for

FIREFOX = Path(sys.prefix) / "bin/FirefoxApp/firefox"


class Browser:
    def __init__(self, session_url):
        self.url = session_url

    def call(self, path, body=None):
        return fetch_json(f"{self.url}/{path}", body=body)["value"]

    def open(self, url):
        self.call("url", {"url": url})

    def run(self, script, *args):
        return self.call("execute/sync", {"script": script, "args": args})

    def text(self, selector):
        """What a person sees there: nothing if it is missing or hidden."""
        script = """const found = document.querySelector(arguments[0]);
                    return found?.checkVisibility() ? found.innerText : "";"""
        return self.run(script, selector)

    def element(self, selector):
        return self.call("element", {"using": "css selector", "value": selector})

    def type(self, selector, keys):
        (element,) = self.element(selector).values()
        self.call(f"element/{element}/value", {"text": keys})

    def click(self, selector):
        (element,) = self.element(selector).values()
        self.call(f"element/{element}/click", {})

    def drag(self, selector, start, end):
        """Between two distances from the element's centre."""
        move = {"type": "pointerMove", "origin": self.element(selector), "y": 0}
        press, release = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        steps = [move | {"x": start}, press, move | {"x": end}, release]
        self.call("actions", {"actions": [{"type": "pointer", "id": "mouse", "actions": steps}]})

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.call("screenshot")))


@contextlib.contextmanager
def firefox(folder, dark=False):
    # All but loopback goes to a proxy on a port that is held here and refuses every connection.
    with socket.socket() as nowhere:
        nowhere.bind(("127.0.0.1", 0))
        proxy = f"127.0.0.1:{nowhere.getsockname()[1]}"
        preferences = {
            "network.proxy.failover_direct": False,
            "network.proxy.allow_bypass": False,
            "network.dns.disabled": True,
            "network.trr.mode": 5,
            "network.connectivity-service.enabled": False,
            "network.captive-portal-service.enabled": False,
            "layout.css.prefers-color-scheme.content-override": 0 if dark else 1,
        }
        options = {"binary": str(FIREFOX), "args": ["-headless"], "prefs": preferences}
        capabilities = {
            "acceptInsecureCerts": True,
            "proxy": {"proxyType": "manual", "httpProxy": proxy, "sslProxy": proxy},
            "moz:firefoxOptions": options,
        }
        port = free_port()
        url = f"http://127.0.0.1:{port}"
        command = ["geckodriver", "--port", port, "--websocket-port", free_port()]
        environment = os.environ | {"HOME": str(folder), "LD_LIBRARY_PATH": f"{sys.prefix}/lib"}
        with running([*command, "--profile-root", folder], folder / "browser.log", environment):
            wait_for(lambda: fetch_json(f"{url}/status"))
            body = {"capabilities": {"alwaysMatch": capabilities}}
            session = fetch_json(f"{url}/session", body=body)["value"]["sessionId"]
            browser = Browser(f"{url}/session/{session}")
            browser.call("window/rect", {"width": 1280, "height": 1000})
            yield browser
