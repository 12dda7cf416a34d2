"""The package's layers: which room and folder may import which, no circles, and no folder too wide to see."""

import ast
from functools import cache
from graphlib import TopologicalSorter

from fixtures import ROOT

import packlake

# Each room with the rooms that it may import. `_errors.py` and `_common` are open to all.
ROOMS = {
    "_plan": set(),
    "_media": {"_plan"},
    "_lake": {"_plan", "_media"},
    "_ray": {"_lake"},
    "_ingest": {"_ray", "_plan", "_media", "_lake"},
    "_export": {"_plan", "_media", "_lake", "_load"},
    "_search": {"_lake"},
    "_load": {"_plan", "_media", "_lake"},
    "_convert": {"_ingest", "_plan", "_media", "_lake", "_load"},
    "_derive": {"_ray", "_search", "_plan", "_media", "_lake", "_load"},
    "_view": {"_search", "_plan", "_media", "_lake", "_load"},
}
ROOMS["_api"] = set(ROOMS)
ROOMS["_cli"] = set(ROOMS)
ONLY_IN = {"duckdb": {"_lake"}, "deltalake": {"_lake"}, "click": {"_cli"}, "faiss": {"_search"}, "ray": {"_ray"}}
NOT_IN_PLAN = {"torch", "pyarrow", "fsspec", "PIL", "os", "io", "pathlib", "random"}

# Within these rooms, a folder imports none of those after it.
LAYERS = {
    "_lake": ["local", "remote", "store", "index", "sql", "edit", "derived", "upkeep"],
    "_ingest": ["find", "link", "layouts", "check", "commit"],
}
WIDEST_FOLDER = 18


@cache
def import_statements(path):
    """Also those inside functions, and those that only the type checker follows."""
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)]


def imports(pattern="*/**/*.py"):
    for path in (ROOT / "packlake").glob(pattern):
        room = path.relative_to(ROOT).parts[1]
        for node in import_statements(path):
            if isinstance(node, ast.Import):
                yield from ((path, room, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path, room, [*node.module.split("."), alias.name]) for alias in node.names)


def test_a_room_imports_only_rooms_above_it():
    for path, room, (package, *inside) in imports():
        if package == "packlake" and room != "_cli":
            assert inside and inside[0].startswith("_"), f"{path} imports the package's public face"
            assert inside[0] not in ROOMS or inside[0] in ROOMS[room] | {room}, f"{path} imports {inside[0]}"


def test_what_is_open_to_all_imports_no_room():
    for path, room, (package, *inside) in imports("**/*.py"):
        if package == "packlake" and room in ("_common", "_errors.py"):
            assert inside[0] not in ROOMS, f"{path} imports {inside[0]}"


def test_a_folder_imports_only_folders_before_it():
    for path, room, names in imports():
        order, folder = LAYERS.get(room, []), path.relative_to(ROOT).parts[2]
        if folder in order and names[:2] == ["packlake", room]:
            assert names[2] not in order[order.index(folder) + 1 :], f"{path} imports {names[2]}"


def test_no_modules_import_each_other_in_a_circle():
    def module_of(path):
        return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    graph = {module_of(path): set() for path in (ROOT / "packlake").rglob("*.py")}
    for path, _, names in imports("**/*.py"):
        imported = next((name for name in (".".join(names), ".".join(names[:-1])) if name in graph), None)
        graph[module_of(path)] |= {imported} - {None, module_of(path)}
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)  # a circle raises CycleError, naming it


def test_no_folder_is_too_wide_to_see():
    for folder in {path.parent for path in (ROOT / "packlake").rglob("*") if "__pycache__" not in path.parts}:
        entries = [path for path in folder.iterdir() if not path.name.startswith("__")]
        assert len(entries) <= WIDEST_FOLDER, f"{folder} has {len(entries)} entries"


def test_libraries_stay_in_their_rooms():
    for path, room, (package, *_) in imports():
        assert room in ONLY_IN.get(package, {room}), f"{path} imports {package}"
        assert room != "_plan" or package not in NOT_IN_PLAN, f"{path} imports {package}"


def test_every_public_name_resolves_and_is_documented():
    assert sorted(packlake._HOMES) == sorted(packlake.__all__)
    assert all(getattr(packlake, name).__doc__ for name in packlake.__all__)
