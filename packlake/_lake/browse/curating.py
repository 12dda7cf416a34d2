"""What the page needs for editing: the lake's tags, and its groups of duplicates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from packlake._lake.edit.undoable.tags import SECTION_BREAK
from packlake._lake.sql.engine import Connection
from packlake._lake.sql.quoting import guarded, quote
from packlake._lake.sql.syntax import as_statement

_MOST_TAGS, _TAG_CHARACTERS = 20_000, 60
_GROUPS_AT_ONCE, _MOST_MEMBERS = 50, 24


def common_tags(db: Connection, columns: Sequence[tuple[str, bool]]) -> list[tuple[str, int]]:
    """Return the commonest tags with their counts. Each column comes with whether it holds lists."""
    texts = (f"array_to_string({quote(name)}, ',')" if is_list else quote(name) for name, is_list in columns)
    parts = f"string_split(regexp_replace(concat_ws(',', {', '.join(texts)}), ?, ',', 'g'), ',')"
    return db.execute(
        f"SELECT trim(part) AS tag, count(*) FROM (SELECT unnest({parts}) AS part FROM samples) "
        f"WHERE length(part) <= {_TAG_CHARACTERS} AND tag != '' GROUP BY tag ORDER BY 2 DESC, tag LIMIT {_MOST_TAGS}",
        [SECTION_BREAK],
    ).fetchall()


def duplicate_groups(db: Connection, sql: str, group: str, best: str, skipped: int) -> tuple[int, list[Any]]:
    """Count the undecided groups that have a member in a selection, and return some, each as its size and members.

    A group is decided once it has one member, or all are marked as best. The best member comes first.
    """
    group, best = quote(group), quote(best)
    db.execute(
        f"CREATE TEMP TABLE _undecided AS SELECT {group} AS name, count(*) AS size FROM samples "
        f"WHERE {group} IS NOT NULL GROUP BY 1 HAVING size > 1 AND NOT bool_and({best}) "
        f"AND bool_or(id IN (SELECT id FROM {guarded(as_statement(db, sql))}))"
    )
    member = (
        "{'id': id, 'kind': kind, 'format': format, 'width': width, 'height': height, 'bytes': bytes, "
        f"'duration': duration, 'stamp': left(hash, 16), 'best': {best}}}"
    )
    groups = db.execute(
        f"SELECT _size, list({member} ORDER BY {best} DESC, width * height DESC, bytes DESC, id)[:{_MOST_MEMBERS}] "
        f"FROM samples JOIN (SELECT name AS _name, size AS _size FROM _undecided ORDER BY name "
        f"LIMIT {_GROUPS_AT_ONCE} OFFSET {skipped:d}) ON {group} = _name GROUP BY _name, _size ORDER BY _name"
    ).fetchall()
    return db.execute("SELECT count(*) FROM _undecided").fetchall()[0][0], groups
