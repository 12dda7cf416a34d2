"""Writing an output file so that it replaces only an earlier output of the same kind, and only when it is whole."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from packlake._errors import PacklakeError


@contextmanager
def replacing(path: Path, check: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a draft to write to, which takes the place of `path` if the block ends well.

    `check` raises if what lies at the path may not be replaced. A command also calls it before it begins its work.
    """
    try:
        if path.exists() and not path.is_file():  # a pipe or a terminal, which holds nothing to lose
            yield path
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".packlake-{uuid.uuid4().hex}")
        draft.touch(exist_ok=False)
        try:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield draft
            check(path)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise PacklakeError(f"{path} cannot be written: {error.strerror}.") from None
