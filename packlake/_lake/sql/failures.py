"""Turning DuckDB's errors into ours, which name the thing and the remedy."""

from __future__ import annotations

import re

from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake.index.later import refuse_if_added_later
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.sql.memory import OutOfMemory

_UNKNOWN_COLUMN = re.compile(
    r'(?:Referenced column|does not have a column named|Column) "?([^"\n]+?)"?(?: not found|\n|$)'
)


def is_disk_full(error: Exception) -> bool:
    """Tell whether DuckDB has failed for want of room to spill to."""
    return bool(re.search("No space left|quota exceeded|max_temp_directory_size", str(error)))


def as_our_error(error: Exception, snapshot: Snapshot, columns: list[str]) -> PacklakeError:
    """Return the error to raise in place of DuckDB's. `columns` are all that the SQL could have named."""
    message = str(error)
    if (unknown := _UNKNOWN_COLUMN.search(message)) and unknown[1] not in columns:
        refuse_if_added_later(snapshot, unknown[1])
    is_memory = re.search("Out of Memory Error|maximum total string size", message)
    return (OutOfMemory if is_memory else PacklakeError)(_reword(message, columns))


def _reword(message: str, columns: list[str]) -> str:
    if (found := _UNKNOWN_COLUMN.search(message)) and found[1] not in columns:
        name = found[1]
        hint = did_you_mean(name, columns) or " If it is text, put it in single quotes."
        return f'Column "{name}" is not in this lake.{hint} Columns: {listed(columns, 40)}.'
    if ours := re.search(r"PacklakeError: (.*)", message):
        return ours[1]
    if found := re.search(r"(?:No files found|Cannot open file).*?([\w.-]+\.parquet)", message):
        return f"The index file {found[1]} is missing. If a vacuum has just removed it, run this again."
    if found := re.search(r"not provided for the following .*parameters: (\w+)", message):
        return f"The SQL has the placeholder ${found[1]}, and params (--param) lacks its value."
    if re.search(r"No function matches .*?(~~|like|lower|upper|regexp_|_with)\S*\(VARCHAR\[\]", message):
        return (
            "The SQL uses a list of texts, such as `captions`, as one text. mentions(id, 'cat') searches all captions; "
            "for one list, write array_to_string(captions, ' ') ILIKE '%cat%'."
        )
    if found := re.search(r"Subquery returns (\d+) columns - expected 1", message):
        return f"A subquery gives {found[1]} columns where one is needed. Name it, as in id IN (SELECT id FROM …)."
    if "Permission Error" in message:
        return "SQL reads only `samples`. To use another file, pass it in tables= (for packlake query, --table)."
    return "The SQL failed. " + re.sub(r"\s*LINE \d+:.*", "", message, flags=re.DOTALL).strip()
