"""Folders that only their owner may enter, for whatever the server makes of users' data."""

from contextlib import suppress
from pathlib import Path

_OWNER_ONLY = 0o700


def make_private(folder: Path) -> None:
    """Create the folder and its missing parents, or close an existing one to other accounts."""
    for missing in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
        missing.mkdir(_OWNER_ONLY, exist_ok=True)
    close_to_others(folder)


def close_to_others(folder: Path) -> None:
    """Does nothing to a folder that is absent, read-only or another account's."""
    with suppress(OSError):
        folder.chmod(_OWNER_ONLY)
