"""Remake docs/viewer.png: the viewer on the demo's data. Needs chromium and chromedriver on PATH."""

import io
import json
import tempfile
import threading
from pathlib import Path
from urllib.parse import urlencode

from browsers import browser, settle
from landscapes import draw_set
from PIL import Image

import packlake
from packlake._view.server import serving

STATE = {"sql": "aspect BETWEEN 0.5 AND 2", "filters": json.dumps([{"column": "aesthetic", "low": 5.6, "high": 9}])}


def main():
    with tempfile.TemporaryDirectory() as folder:
        lake = Path(folder) / "lake"
        packlake.ingest(lake, draw_set(Path(folder) / "landscapes"))
        with serving(lake, port=0) as server, browser("chromium", 1280, 800) as driver:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            driver.get(f"{server.url}&{urlencode(STATE)}")
            settle(driver)
            driver.execute_script("document.getElementById('lake-root').textContent = ''")  # a temporary path
            shot = Image.open(io.BytesIO(driver.get_screenshot_as_png())).convert("RGB")
            server.shutdown()
    target = Path(__file__).parent.parent / "docs/viewer.png"
    shot.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=20, dither=Image.Dither.NONE).save(target, optimize=True)
    print(f"{target}: {target.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
