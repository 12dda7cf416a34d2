"""Remake docs/pictures/viewer.png and editing.png from the demo's data. Needs chromium and chromedriver on PATH."""

import io
import json
import tempfile
import threading
from pathlib import Path
from urllib.parse import urlencode

from browsers import browser, settle
from PIL import Image
from selenium.webdriver import ActionChains, Keys

import packlake
from packlake._view.landscapes import draw_set
from packlake._view.server import serving

STATE = {"sql": "aspect BETWEEN 0.5 AND 2", "filters": json.dumps([{"column": "aesthetic", "low": 5.6, "high": 9}])}


def mark_and_reject(driver):
    keys = ActionChains(driver).send_keys(Keys.RIGHT, "x", Keys.RIGHT, "xx", Keys.RIGHT)
    keys.key_down(Keys.SHIFT).send_keys(Keys.RIGHT * 3).key_up(Keys.SHIFT).perform()


def shoot(lake, name, state, act=None):
    with serving(lake, port=0, edit=bool(act)) as server, browser("chromium", 1280, 800) as driver:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        driver.get(f"{server.url}&{urlencode(state)}")
        settle(driver)
        driver.execute_script("document.getElementById('lake-root').textContent = ''")  # a temporary path
        if act:
            act(driver)
        shot = Image.open(io.BytesIO(driver.get_screenshot_as_png())).convert("RGB")
        server.shutdown()
    target = Path(__file__).parent.parent / "docs/pictures" / name
    shot.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=20, dither=Image.Dither.NONE).save(target, optimize=True)
    print(f"{target}: {target.stat().st_size // 1000} kB")


def main():
    with tempfile.TemporaryDirectory() as folder:
        lake = Path(folder) / "lake"
        packlake.ingest(lake, draw_set(Path(folder) / "landscapes"))
        shoot(lake, "viewer.png", STATE)
        shoot(lake, "editing.png", {}, mark_and_reject)


if __name__ == "__main__":
    main()
