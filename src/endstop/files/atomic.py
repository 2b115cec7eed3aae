"""Replacing what a file holds all at once, while it stays the same file to its users."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The path holds either what it held, or all that was written. Links, owner and mode stay.

    Where a rename would lose those, or cannot be done, the finished draft is copied over the file.
    Only that copy can be interrupted, which leaves the start of the new contents.
    """
    path = Path(os.path.realpath(path))
    folder = path.parent
    if path.exists() and not os.access(folder, os.W_OK):
        folder = Path(tempfile.gettempdir())
    draft = folder / f".endstop-{secrets.token_hex(8)}.tmp"
    try:
        with draft.open("xb") as file:
            can_stand_in = _make_like(draft, path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if can_stand_in:
            with suppress(OSError):  # such as a file that is mounted into a container
                draft.replace(path)
                return
        with draft.open("rb") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
            target.flush()
            os.fsync(target.fileno())
    finally:
        draft.unlink(missing_ok=True)


def _make_like(draft: Path, path: Path) -> bool:
    """Returns whether the draft can take the file's place."""
    if not path.exists():
        return True
    old, new = path.stat(), draft.stat()
    try:
        shutil.copystat(path, draft)
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(draft, old.st_uid, old.st_gid)
    except OSError:
        return False
    return old.st_nlink == 1
