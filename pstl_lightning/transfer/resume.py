"""Keep a resumed seed on the data, the split and the settings that its finished work had."""

from pathlib import Path

from pstl_lightning.errors import InputError
from pstl_lightning.transfer.methods import Row
from pstl_lightning.transfer.replicate import Replicate
from pstl_lightning.transfer.settings import changes
from pstl_lightning.transfer.stages import is_done
from pstl_lightning.transfer.storage.folder import row_folder, seed_folder
from pstl_lightning.transfer.storage.formats import read_json, write_json
from pstl_lightning.transfer.storage.splits import SETTINGS, has_split, keep_split, same_split

RESULT, _DATA = "result.json", "data.json"


def is_finished(folder: Path, seed: int, row: Row) -> bool:
    """Tell whether the run in ``folder`` has this row's result, and all that it points to."""
    path = row_folder(folder, seed, row) / RESULT
    if not path.exists():
        return False
    result = read_json(path)
    stages = [folder / stage for stage in result.get("stages", {}).values()]
    return (folder / result.get("checkpoint", "")).exists() and all(map(is_done, stages))


def check_seed(folder: Path, replicate: Replicate, rows: list[Row]) -> None:
    """Refuse a ``replicate`` that is not the one with which its seed began. It writes nothing."""
    if changed := _changed_data(folder, replicate) or _changed_settings(folder, replicate):
        raise InputError(
            f"Cannot resume {folder}, because results would be mixed. Since seed {replicate.seed} began, "
            f"{changed}. Change that back, or give a new --output."
        )
    if replicate.stored_split is None or not _half_done(folder, replicate.seed, rows):
        return
    if not same_split(replicate.stored_split, replicate.target.state_dict()):
        raise InputError(
            f"Cannot add methods to seed {replicate.seed} of {folder}: an earlier release tested on copies "
            "or groups of its training samples, which this one leaves out. Give a new --output."
        )


def note_seed(folder: Path, replicate: Replicate, rows: list[Row]) -> None:
    """Store what ``check_seed`` compares with."""
    place = seed_folder(folder, replicate.seed)
    if (place / SETTINGS).exists():
        return
    if replicate.stored_split is not None:
        keep_split(place, replicate.target, replicate.stored_split)
    elif has_split(replicate.target):
        # An earlier release's rows that saved no split, such as ridge's, run again on today's.
        for row in _half_done(folder, replicate.seed, rows):
            (row_folder(folder, replicate.seed, row) / RESULT).unlink()
    write_json(place / _DATA, replicate.record.fingerprints)
    write_json(place / SETTINGS, replicate.record.settings)


def _half_done(folder: Path, seed: int, rows: list[Row]) -> list[Row]:
    """Return the seed's finished rows, if others are still to join them."""
    finished = [row for row in rows if is_finished(folder, seed, row)]
    return finished if len(finished) < len(rows) else []


def _changed_data(folder: Path, replicate: Replicate) -> str | None:
    path = seed_folder(folder, replicate.seed) / _DATA
    before = {}
    if path.exists():
        before = read_json(path)
    elif replicate.stored_split and "fingerprint" in replicate.stored_split:  # Where release 0.1.0 kept it.
        before = {"data": replicate.stored_split["fingerprint"]}
    now = replicate.record.fingerprints
    return next((f"the {name} changed" for name in before if now.get(name) != before[name]), None)


def _changed_settings(folder: Path, replicate: Replicate) -> str | None:
    path = seed_folder(folder, replicate.seed) / SETTINGS
    if not path.exists() or not (changed := changes(read_json(path), replicate.record.settings)):
        return None
    what = "the data" if changed[0].startswith(("data", "source")) else "settings"
    return f"{what} changed: {'; '.join(changed[:5])}"
