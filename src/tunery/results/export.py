"""Writes one trial to a folder that stands without its sweep, for `tunery export`.

The folder is filled under another name beside its place, cleared of secrets, and then renamed.
"""

import filecmp
import json
import os
import re
import shutil
import warnings
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from tunery.formats.base_config import BaseConfig
from tunery.formats.digests import digest
from tunery.model import layout
from tunery.model.code import FILE
from tunery.model.errors import InputError, SweepError, TuneryError
from tunery.model.values import Json, flatten
from tunery.results.export_record import CHECKPOINT, FILES, ExportedTrial, readme_of
from tunery.results.folder_source import FolderSource
from tunery.results.reproduction import directory_of, reproduction
from tunery.results.saved_secrets import SecretHider, names_in_pickle
from tunery.results.trial import SweepSource, files_of
from tunery.storage.checkpoints import damage_to, is_checkpoint, sync_tree
from tunery.storage.files import remove
from tunery.storage.saved_state import AS_REPORTED
from tunery.storage.secret_files import holds_credentials, secrets_around
from tunery.storage.syncing import sync
from tunery.storage.temporary import TemporaryFolder

_TRIES = 5
"""How often to start again if a live sweep removes the checkpoint during the copy."""
_ONLY_FOR_RESUMING = re.compile(r"tunery-[\w-]+\.pkl")


def export(source: SweepSource, folder: Path, trial: int | None) -> Path:
    """Export a trial, or the best one. Warn if the export has no checkpoint that one expects."""
    folder, record = write_export(source, folder, trial)
    if record["checkpoint_was_removed"]:
        warnings.warn(record["remarks"][0], stacklevel=3)
    return folder


def write_export(
    source: SweepSource, folder: Path, trial: int | None
) -> tuple[Path, dict[str, Json]]:
    """Export a trial, or the best one. Return the new folder and the record that it holds."""
    folder = Path(os.path.realpath(os.path.expanduser(folder)))
    try:
        _check_place(folder, source.folder)
        chosen = ExportedTrial(source, trial)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with closing(TemporaryFolder(parent=str(folder.parent))) as scratch:
            draft = scratch.path
            for tries_left in reversed(range(_TRIES)):
                if _copy_checkpoint(source, chosen, draft / CHECKPOINT):
                    break
                earlier, chosen = chosen, ExportedTrial(source, trial)
                if chosen.trial.checkpoint == earlier.trial.checkpoint:
                    break
                if not tries_left:
                    raise SweepError("the checkpoint keeps being replaced. Export an ended trial.")
            record = _fill(draft, source, chosen, folder.name)
            sync_tree(draft)
            _check_place(folder, source.folder)
            draft.rename(folder)  # This fails if the folder has gained files since.
        sync(folder.parent)
    except OSError as error:
        raise TuneryError(
            f"the export to {folder} failed, and nothing was written: {error}. Fix that, or give "
            "another folder."
        ) from None
    return folder, record


def _check_place(folder: Path, sweep: Path | None) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already, and is left as it is. Give a new folder.")
    if folder == Path.cwd() or os.path.ismount(folder):
        raise InputError(
            f"{folder} is the working directory or a mount point, which can't be written in one "
            f"step. Give a new folder in it, such as {folder / 'model'}."
        )
    if sweep and folder.is_relative_to(sweep.resolve() / layout.TRIALS):
        raise InputError(f"{folder} is among the sweep's own files. Give a folder outside it.")


def _copy_checkpoint(source: SweepSource, chosen: ExportedTrial, copy: Path) -> bool:
    """Copy the trial's checkpoint, if it has one. Return False if that is gone."""
    if (kept := chosen.trial.checkpoint) is None or (files := files_of(source)) is None:
        return True
    if not is_checkpoint(kept.path) or not (original := files.checkpoint(kept.path, chosen)):
        return False
    _copy_tree(original, copy, follows_links=True)
    if damage := damage_to(original, kept.size):
        remove(copy)
        with source.reading() as sweep_state:
            if kept.path not in sweep_state.holders or not original.exists():
                return False
        raise TuneryError(
            f"trial {chosen.trial.id}'s checkpoint, {original}, {damage}. Restore it from a copy, "
            "or export another trial."
        )
    for file in copy.iterdir():
        if _ONLY_FOR_RESUMING.fullmatch(file.name) and file.name != AS_REPORTED:
            file.unlink()
    return True


def _copy_tree(root: Path, copy: Path, follows_links: bool) -> dict[Path, str]:
    """Copy a folder, and return the cause for each entry of the copy that was left out.

    A link within the folder stays one. One that leads out is replaced by its target if
    `follows_links`. Otherwise it is left out, since it may lead to a whole data set.
    """
    left_out, root = {}, root.resolve()

    def visit(folder: Path, into: Path, ancestors: tuple[Path, ...]) -> None:
        into.mkdir()
        for entry in sorted(folder.iterdir()):
            target, real = into / entry.name, Path(os.path.realpath(entry))
            with suppress(FileNotFoundError):  # A trial that is running may remove it.
                if not real.exists() or not (real.is_file() or real.is_dir()):
                    left_out[target] = "it is no file or folder"
                elif entry.is_symlink() and real.is_relative_to(root):
                    target.symlink_to(os.path.relpath(copy / real.relative_to(root), into))
                elif entry.is_symlink() and (
                    not follows_links or any(each.is_relative_to(real) for each in ancestors)
                ):
                    left_out[target] = "it is a link that leads out of the trial's folder"
                elif real.is_dir():
                    visit(entry, target, (*ancestors, real))
                else:
                    shutil.copyfile(entry, target)
                    target.chmod(real.stat().st_mode & 0o777 | 0o600)

    with suppress(FileNotFoundError):
        visit(root, copy, (root,))
    return left_out


def _fill(draft: Path, source: SweepSource, chosen: ExportedTrial, name: str) -> dict[str, Json]:
    """Add all but the checkpoint to the draft, hide the secrets in it, and return the record."""
    trial, files = chosen.trial, files_of(source)
    project = directory_of(chosen.spec.target, files.folder if files else None)
    left_out, patched = {}, None
    if files:
        if work := files.work(trial.id, trial.attempts, chosen):
            left_out = _copy_tree(work, draft / FILES, follows_links=False)
        if isinstance(source, FolderSource):
            source.fetch(layout.log_of(trial.id))
        with suppress(FileNotFoundError):
            shutil.copyfile(files.folder / layout.log_of(trial.id), draft / "log.txt")
        patched = _write_base_config(chosen, files.folder, project, draft)
    for folder in (draft / CHECKPOINT, draft / FILES):
        with suppress(OSError):
            folder.rmdir()  # This removes it only if it is empty.

    recipe = chosen.spec.target.recipe
    named = re.findall(r"[\w./~-]+", str(recipe and (recipe.command or recipe.function)))
    hider = SecretHider(secrets_around(project, named))
    hidden = _hide_secrets(draft, hider, left_out)
    hide = hider.redactor
    _link_duplicates(draft)

    with source.reading() as sweep_state:
        sweep = files.folder if files else None
        command = reproduction(
            sweep_state,
            trial,
            sweep,
            chosen.spec,
            f"{name}-again",
            patched.name if patched else None,
        )
    if command:
        script = draft / "train.sh"
        script.write_text(_script(hide.known(command), trial.id), encoding="utf-8")
        script.chmod(script.stat().st_mode | 0o111)
    state = draft / CHECKPOINT / AS_REPORTED
    record: dict[str, Json] = hide.value(
        chosen.record(
            draft,
            project=project,
            base_config=patched.name if patched else None,
            imports=names_in_pickle(state) if state.is_file() else None,
            hidden=[str(file.relative_to(draft)) for file in hidden],
            left_out={str(file.relative_to(draft)): why for file, why in left_out.items()},
        )
    )
    config = json.dumps(record["config"], indent=2, ensure_ascii=False)
    (draft / "config.json").write_text(f"{config}\n", encoding="utf-8")
    (draft / "record.json").write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    (draft / "README.md").write_text(readme_of(record), encoding="utf-8", errors="replace")
    return record


def _write_base_config(
    chosen: ExportedTrial, sweep: Path, project: Path, draft: Path
) -> Path | None:
    """Write the patched `base_config` as the trial had it. Return the file, or None."""
    target = chosen.spec.target
    if not (name := ((target.recipe and target.recipe.command) or {}).get("base_config")):
        return None
    is_current = not chosen.ran_elsewhere or chosen.trial.attempts == 1
    for given in sweep.glob(layout.config_of(chosen.trial.id, ".*")):
        if given.suffix == (Path(name).suffix or given.suffix) and is_current:
            return Path(shutil.copy(given, draft / f"base_config{given.suffix}"))
    # Another machine keeps its patched copy, so the file is patched again if it is unchanged.
    original = project / os.path.expanduser(name)
    with suppress(OSError, InputError):
        if digest(FILE, str(original), original.read_bytes()) == target.parts.get("base config"):
            base = BaseConfig.read(original, chosen.spec.paths)
            values = flatten(chosen.trial.config, chosen.spec.paths)
            paths = {".".join(path): path for path in chosen.spec.paths}
            file = draft / f"base_config{base.suffix}"
            file.write_text(base.patched({paths[n]: v for n, v in values.items()}), "utf-8")
            return file
    chosen.remarks.append(
        f"The patched {name} is missing, since that file has changed or gone since the run. Put "
        "it back and export again, or apply config.json to it."
    )
    return None


def _hide_secrets(draft: Path, hider: SecretHider, left_out: dict[Path, str]) -> list[Path]:
    """Remove credential files, and hide secrets in the rest. Return the files that changed."""
    entries = sorted(draft.rglob("*"))
    files = [entry for entry in entries if entry.is_file() and not entry.is_symlink()]
    for file in files:
        hider.learn(file)
    for entry in entries:
        if os.path.lexists(entry) and holds_credentials(entry):
            remove(entry)
            left_out[entry] = "it seems to hold credentials"
    hidden = []
    for file in filter(os.path.exists, files):
        outcome = hider.hide(file, is_needed=file.is_relative_to(draft / CHECKPOINT))
        if outcome == "hidden":
            hidden.append(file)
        elif outcome == "removed":
            left_out[file] = "it holds a secret"
    for entry in entries:
        if entry.is_symlink() and not entry.exists():
            entry.unlink()
    return hidden


def _link_duplicates(draft: Path) -> None:
    """Replace the script's own copy of the checkpoint with links, so that it is stored once."""
    kept = {file.name: file for file in (draft / CHECKPOINT).rglob("*") if file.is_file()}
    for file in [file for file in (draft / FILES).rglob("*") if not file.is_symlink()]:
        if (twin := kept.get(file.name)) and filecmp.cmp(file, twin, shallow=False):
            file.unlink()
            file.symlink_to(os.path.relpath(twin, file.parent))


def _script(command: str, trial: int) -> str:
    return (
        f"#!/bin/sh\n# Trains the config of trial {trial} again, with the project's code as it is "
        f'now.\nhere=$(cd "$(dirname "$0")" && pwd)\n{command}\n'
    )
