"""Follow docs/tutorial.md in a temporary folder, with this environment's packlake, and print what it prints.

With --pictures, the pictures that it makes replace those in docs/pictures.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

DOCS = Path(__file__).parent.parent / "docs"


def follow(folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for kind, text in re.findall(r"```(\w+)\n(.*?)```", (DOCS / "tutorial.md").read_text("utf-8"), re.DOTALL):
        if kind in ("python", "toml"):
            (folder / re.match(r"# (\S+)\n", text)[1]).write_text(text, "utf-8")
        for line in text.splitlines() if kind == "sh" else ():
            if not line.startswith("packlake view"):  # it serves until it is stopped; screenshot.py has its picture
                print(f"$ {line}", flush=True)
                subprocess.run(line, shell=True, check=True, cwd=folder, env=environment)


def main():
    with tempfile.TemporaryDirectory() as folder:
        follow(Path(folder))
        for name in ("preview.png", "result.png") if "--pictures" in sys.argv else ():
            with Image.open(Path(folder) / name) as picture:
                small = picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
            small.save(DOCS / "pictures" / name, optimize=True)


if __name__ == "__main__":
    main()
