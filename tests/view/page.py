"""The viewer's page in a real browser."""

import json
import runpy
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlencode, urlsplit

from fixtures import ROOT
from selenium.webdriver import ActionChains

tools = SimpleNamespace(**runpy.run_path(str(ROOT / "tools/browsers.py")))
SIZE = (1000, 640)


class Page:
    """Each action waits until the page has settled. Set `client` to look at another lake."""

    def __init__(self, driver, client):
        self.driver, self.client, self.errors = driver, client, []

    def open(self, **state):
        self.errors += tools.take_errors(self.driver)
        fields = {name: json.dumps(value) if isinstance(value, list) else value for name, value in state.items()}
        self.driver.get(f"{self.client.url}&{urlencode(fields)}")
        self.settle()

    def reload(self):
        self.driver.refresh()
        self.settle()

    def state(self):
        """The fields of the address."""
        return dict(parse_qsl(urlsplit(self.driver.current_url).query))

    def one(self, selector):
        return self.driver.find_element("css selector", selector)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def each(self, selector, what="textContent"):
        return self.run(f"return [...document.querySelectorAll(arguments[0])].map(e => e.{what})", selector)

    def ids(self):
        return self.each(".tile", "dataset.id")

    def click(self, selector):
        self.one(selector).click()
        self.settle()

    def press(self, *keys):
        self.actions().send_keys(*keys).perform()
        self.settle()

    def actions(self):
        return ActionChains(self.driver, duration=0)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def resize(self, width, height):
        tools.resize(self.driver, width, height)
        self.until(f"innerWidth === {width} && innerHeight === {height}")

    def settle(self):
        tools.settle(self.driver)

    def until(self, expression):
        return tools.until(self.driver, expression)
