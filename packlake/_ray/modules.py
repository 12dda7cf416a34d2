"""Taking the user's own Python files to workers that do not have them, or have an older copy.

Ray's `py_modules` cannot do this job. It uploads only within `ray.init`, which the user's program may have called
already, and it always imports from its own copy, where a module does not find the data files beside it.
"""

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

UserModules = dict[str, dict[str, bytes]]
"""For each folder of `sys.path`, the contents of the files below it, by their relative paths."""


def user_modules() -> UserModules:
    """Return the imported modules that are not installed, with the files beside them, which they may import later."""
    installed = [Path(path).resolve() for path in _installed_folders()]
    folders: set[tuple[str, Path, Path]] = set()  # (top package, its folder of sys.path, a module's folder)
    files: set[Path] = set()
    compiled = set()
    for name, module in sys.modules.copy().items():
        attributes = getattr(module, "__dict__", {})  # a lazy module imports when asked for an attribute
        if not isinstance(file := attributes.get("__file__"), str) or not Path(file).is_absolute():
            continue
        if any(file.startswith(f"{folder}/") for folder in installed):
            continue
        path, parts = Path(file), (getattr(attributes.get("__spec__"), "name", None) or name).split(".")
        depth = len(parts) - (path.stem != "__init__")
        if any(map(path.resolve().is_relative_to, installed)) or depth >= len(path.parents):
            continue
        if path.suffix != ".py":
            compiled.add(parts[0])  # half a package would only hide the workers' own
        folders.add((parts[0], path.parents[depth], path.parent))
        files.add(path)
    modules: UserModules = {}
    for package, root, folder in sorted(folders):
        for path in () if package in compiled else folder.glob("*.py"):
            with suppress(OSError):
                if path in files or path.stat().st_size <= _LARGEST_NEIGHBOUR_BYTES:
                    modules.setdefault(str(root), {})[path.relative_to(root).as_posix()] = path.read_bytes()
    # The worker puts each in front, so that the first of our own path ends up first.
    order = {str(Path(entry).absolute()): place for place, entry in reversed(list(enumerate(sys.path)))}
    return dict(sorted(modules.items(), key=lambda pair: -order.get(pair[0], len(sys.path))))


def make_importable(modules: UserModules) -> None:
    """Put the driver's modules on this worker's `sys.path`.

    If this machine has the same files, they are imported where they lie, so that data files beside them are found too.
    """
    for root, files in modules.items():
        if not all(_has_content(Path(root, name), content) for name, content in files.items()):
            root = _write_to_cache_folder(files)
        sys.path.insert(0, root)
    importlib.invalidate_caches()


def _installed_folders() -> list[str]:
    standard = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    return [*standard, *site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]


def _has_content(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() == content
    except OSError:
        return False


def _write_to_cache_folder(files: dict[str, bytes]) -> str:
    """Write files below a folder of their own in this machine's cache folder, and return its path."""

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
