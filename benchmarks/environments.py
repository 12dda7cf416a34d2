"""One environment per peer, laid over this one: each gets the versions that it asks for, and all share one torch."""

import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version

PACKAGES = {
    "litdata": ["litdata"],
    "lance": ["pylance"],
    "mosaic": ["mosaicml-streaming"],
    "spdl": ["spdl"],
    "dali": ["nvidia-dali-cuda130"],
    "decord": ["decord"],
    "torchcodec": ["torchcodec"],
    "usearch": ["usearch"],
    "scenedetect": ["scenedetect", "opencv-python-headless"],
}


def python_of(work, peer):
    """The interpreter that has this peer; None if it does not install. The others are development dependencies."""
    if peer not in PACKAGES:
        return sys.executable
    folder = work / "environments" / peer
    python, log = folder / "bin/python", folder / "install.log"
    if not log.exists():
        print(f"Installing {peer} in {folder}", flush=True)
        venv.create(folder, clear=True)
        layer = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
        next(folder.glob("lib/*/site-packages")).joinpath("project.pth").write_text(layer)
        pins = [f"{name}=={version(name)}" for name in ("torch", "torchvision")]
        command = [python, "-m", "pip", "install", "--prefer-binary", *PACKAGES[peer], *pins]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=300)
            log.write_text(done.stdout + done.stderr + ("" if done.returncode else "\ninstalled"))
        except subprocess.TimeoutExpired:
            log.write_text("pip did not finish within five minutes")
    return str(python) if log.read_text().endswith("installed") else None
