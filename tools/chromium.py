"""Headless Chromium, for the viewer's tests, its benchmark and its screenshot."""

import os
import shutil
import tempfile
from contextlib import contextmanager

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server", "--hide-scrollbars"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage"),
    "--force-prefers-reduced-motion",  # without a GPU, animations keep a core busy
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def find():
    """The paths of the browser and of its driver, or None."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    driver = shutil.which("chromedriver")
    return (browser, driver) if browser and driver else None


@contextmanager
def chromium(width=1400, height=900):
    from selenium import webdriver

    if not (found := find()):
        raise SystemExit("This needs chromium and chromedriver on PATH.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        options = webdriver.ChromeOptions()
        options.binary_location = found[0]
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0
        for flag in (*FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if as_root else [])):
            options.add_argument(flag)
        # Given the driver's path, Selenium does not run its manager, which would go looking for one online.
        with webdriver.Chrome(options, webdriver.ChromeService(found[1])) as driver:
            resize(driver, width, height)
            yield driver


def resize(driver, width, height):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def until(driver, expression, seconds=40):
    """The value of a JavaScript expression, once it is true."""
    from selenium.webdriver.support.wait import WebDriverWait

    return WebDriverWait(driver, seconds, 0.05).until(
        lambda _: driver.execute_script(f"return {expression}"), expression
    )


def settle(driver, histograms=True):
    """Wait for the page's answers, and for the pictures that are in view."""
    waiting = "body.busy, #detail[open] #stage:empty" + (", #histograms.stale" if histograms else "")
    loaded = (
        "[...document.images].every(image => { const { top, bottom } = image.getBoundingClientRect();"
        " return image.complete || top >= innerHeight || bottom <= 0 })"
    )
    until(driver, f"!document.querySelector('{waiting}') && {loaded}")
