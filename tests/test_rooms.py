import ast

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


def imports():
    for path in (ROOT / "packlake").glob("*/**/*.py"):
        room = path.relative_to(ROOT).parts[1]
        for node in ast.walk(ast.parse(path.read_text())):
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


def test_libraries_stay_in_their_rooms():
    for path, room, (package, *_) in imports():
        assert room in ONLY_IN.get(package, {room}), f"{path} imports {package}"
        assert room != "_plan" or package not in NOT_IN_PLAN, f"{path} imports {package}"


def test_every_public_name_resolves_and_is_documented():
    assert sorted(packlake._HOMES) == sorted(packlake.__all__)
    assert all(getattr(packlake, name).__doc__ for name in packlake.__all__)
