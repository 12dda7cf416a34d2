"""Headless Chromium and Firefox, for the viewer's tests, its benchmark and its screenshot.

Both send to nothing but 127.0.0.1: they resolve no name, and their updates and telemetry are off.

A trace of Chromium still shows a `connect` to an IPv6 address of Google's. That is its test for an IPv6 route
(`HostResolverManager::StartGloballyReachableCheck`), which connects a UDP socket, reads its local address and sends no
packet. No switch or policy turns it off: `IPv6ReachabilityOverrideEnabled` only overrides its result.
"""

import os
import shutil
import tempfile
import time
from contextlib import contextmanager

PROGRAMS = {
    "chromium": (("chromium", "chromium-browser"), "chromedriver"),
    "firefox": (("firefox-esr", "firefox"), "geckodriver"),
}
CHROMIUM_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server", "--hide-scrollbars"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-dev-shm-usage"),
    "--force-prefers-reduced-motion",  # without a GPU, animations keep a core busy
    # These save the processes that every page load would else start.
    *("--process-per-site", "--disable-extensions", "--disable-component-extensions-with-background-pages"),
    "--disable-features=SpareRendererForSitePerProcess,BackForwardCache,RenderDocument,Translate,OptimizationHints,"
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI",
    "--disable-software-rasterizer",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_SWITCHED_OFF = """
    app.normandy.enabled app.shield.optoutstudies.enabled app.update.auto browser.region.update.enabled
    browser.safebrowsing.downloads.enabled browser.safebrowsing.malware.enabled browser.safebrowsing.phishing.enabled
    browser.search.update browser.topsites.contile.enabled datareporting.healthreport.uploadEnabled
    datareporting.policy.dataSubmissionEnabled datareporting.usage.uploadEnabled dom.push.connection.enabled
    dom.ipc.processPrelaunch.enabled extensions.getAddons.cache.enabled extensions.systemAddon.update.enabled
    extensions.update.enabled media.gmp-manager.updateEnabled network.captive-portal-service.enabled
    network.connectivity-service.enabled toolkit.telemetry.enabled toolkit.telemetry.unified
    browser.newtabpage.enabled fission.autostart places.history.enabled
"""
FIREFOX_PREFERENCES = dict.fromkeys(FIREFOX_SWITCHED_OFF.split(), False) | {
    "app.update.disabledForTesting": True,
    "browser.sessionhistory.max_total_viewers": 0,
    "dom.ipc.keepProcessesAlive.web": 1,
    "dom.ipc.processCount": 1,
    "layout.frame_rate": 20,  # every frame is painted by the CPU
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "ui.prefersReducedMotion": 1,
}
# Runs before each page's own scripts. The storage outlasts a reload.
_KEEP_ERRORS = """() => {
    const keep = (text) => (sessionStorage.errors = `${sessionStorage.errors ?? ""}${text}\\n`);
    addEventListener("error", (event) => keep(`${event.message} at ${event.filename}:${event.lineno}`));
    addEventListener("unhandledrejection", (event) => keep(`${event.reason} at ${event.reason?.stack}`));
    addEventListener("securitypolicyviolation", (event) => keep(`${event.violatedDirective}: ${event.blockedURI}`));
}"""


def find(name):
    """Return the paths of a browser and of its driver, or None."""
    names, driver = PROGRAMS[name]
    paths = next(filter(None, map(shutil.which, names)), None), shutil.which(driver)
    return paths if all(paths) else None


@contextmanager
def browser(name, width=1400, height=900):
    """Start "chromium" or "firefox", and yield its Selenium driver."""
    if not (paths := find(name)):
        raise SystemExit(f"This needs {name} and {PROGRAMS[name][1]} on PATH.")
    # Given a driver's path, Selenium does not run its manager, which would go looking for one online.
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
    start = _chromium if name == "chromium" else _firefox
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile, start(*paths, profile) as driver:
        resize(driver, width, height)
        yield driver


def _chromium(program, driver_program, profile):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*CHROMIUM_FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if as_root else [])):
        options.add_argument(flag)
    driver = webdriver.Chrome(options, webdriver.ChromeService(driver_program))
    driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": f"({_KEEP_ERRORS})()"})
    return driver


def _firefox(program, driver_program, profile):
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = program, True
    options.add_argument("--headless")
    for name, value in FIREFOX_PREFERENCES.items():
        options.set_preference(name, value)
    environment = os.environ | {"HOME": profile, "MOZ_CRASHREPORTER_DISABLE": "1", "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"}
    service = webdriver.FirefoxService(driver_program, service_args=["--profile-root", profile], env=environment)
    driver = webdriver.Firefox(options, service)
    driver.script.add_preload_script(_KEEP_ERRORS)
    return driver


def resize(driver, width, height):
    """Set the size of the page, which a window's own frame and least size would change."""
    if driver.name == "firefox":
        viewport = {"width": width, "height": height}
        driver.browsing_context.set_viewport(context=driver.current_window_handle, viewport=viewport)
    else:
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def take_errors(driver):
    """Return, and forget, the errors of scripts and the breaches of the content policy at the current address."""
    script = "try { return sessionStorage.errors } catch {} finally { try { delete sessionStorage.errors } catch {} }"
    return (driver.execute_script(script) or "").splitlines()


def until(driver, expression, seconds=40):
    """Return the value of a JavaScript expression, once it is true. Asking costs CPU, so it asks ever more rarely."""
    deadline, pause = time.monotonic() + seconds, 0.03
    while not (value := driver.execute_script(f"return {expression}")):
        if time.monotonic() > deadline:
            raise TimeoutError(expression)
        time.sleep(pause)
        pause = min(1.4 * pause, 0.25)
    return value


def settle(driver, histograms=True):
    """Wait for the page's answers, and for the pictures that are in view."""
    waiting = "body.busy, #detail[open].loading" + (", #histograms.stale" if histograms else "")
    loaded = (
        "[...document.images].every(image => { const { top, bottom } = image.getBoundingClientRect();"
        " return image.complete || top >= innerHeight || bottom <= 0 })"
    )
    until(driver, f"!document.querySelector('{waiting}') && {loaded}")
