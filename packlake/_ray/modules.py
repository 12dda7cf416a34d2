"""Taking the user's own Python files to workers that do not have them, or have an older copy."""

from __future__ import annotations

import importlib
import site
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import xxhash

from packlake._lake.local import cache_folder

_LARGEST_NEIGHBOUR_BYTES = 1 << 20

Modules = dict[str, dict[str, bytes]]
"""An entry of `sys.path` → the files below it, by their relative path."""


def own_modules() -> Modules:
    """The imported modules that are not installed, with the files beside them, which they may import later."""
    installed = [Path(path).resolve() for path in _installed_folders()]
    folders: set[tuple[str, Path, Path]] = set()
    files: set[Path] = set()
    compiled = set()
    for name, module in sys.modules.copy().items():
        known = getattr(module, "__dict__", {})  # a lazy module imports things when it is asked for an attribute
        if not isinstance(file := known.get("__file__"), str) or not Path(file).is_absolute():
            continue
        if any(file.startswith(f"{folder}/") for folder in installed):
            continue
        path, parts = Path(file), (getattr(known.get("__spec__"), "name", None) or name).split(".")
        depth = len(parts) - (path.stem != "__init__")
        if any(map(path.resolve().is_relative_to, installed)) or depth >= len(path.parents):
            continue
        if path.suffix != ".py":
            compiled.add(parts[0])  # half a package would only hide the workers' own
        folders.add((parts[0], path.parents[depth], path.parent))
        files.add(path)
    modules: Modules = {}
    for package, root, folder in sorted(folders):
        for path in () if package in compiled else folder.glob("*.py"):
            with suppress(OSError):
                if path in files or path.stat().st_size <= _LARGEST_NEIGHBOUR_BYTES:
                    modules.setdefault(str(root), {})[path.relative_to(root).as_posix()] = path.read_bytes()
    # The worker puts each in front, so that the first of our own path ends up first.
    order = {str(Path(entry).absolute()): place for place, entry in reversed(list(enumerate(sys.path)))}
    return dict(sorted(modules.items(), key=lambda pair: -order.get(pair[0], len(sys.path))))


def make_importable(modules: Modules) -> None:
    """From where they are if this machine has the same files, so that data files beside them are found too."""
    for root, files in modules.items():
        if not all(_holds(Path(root, name), content) for name, content in files.items()):
            root = _unpacked(files)
        sys.path.insert(0, root)
    importlib.invalidate_caches()


def _installed_folders() -> list[str]:
    known = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    return [*known, *site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]


def _holds(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() == content
    except OSError:
        return False


def _unpacked(files: dict[str, bytes]) -> str:
    def write(folder: Path) -> dict[str, object]:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return {}

    entry = cache_folder.result_path(
        "modules", sorted((name, xxhash.xxh3_128_hexdigest(data)) for name, data in files.items())
    )
    cache_folder.fill(entry, write)
    return str(entry)
