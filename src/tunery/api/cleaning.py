"""Frees the disk that a sweep's checkpoints take, short of those that it needs to go on."""

from contextlib import ExitStack, closing
from pathlib import Path

from tunery.api.recorded import Recorded
from tunery.checkpoints.folders import CheckpointFolders
from tunery.core.retention import Retention
from tunery.model.errors import FolderError
from tunery.model.facts import Fact
from tunery.model.spec import Keep
from tunery.store.folder import check_writable
from tunery.store.lock import FolderLock
from tunery.store.writer import RecordWriter


def clean(folder: Path, keep: Keep) -> tuple[int, int, int]:
    """Returns how many checkpoints were removed, their bytes, and how many are left."""
    source = Recorded(folder)
    check_writable(folder)
    with ExitStack() as stack:
        stack.callback(FolderLock(folder).release)
        ledger = stack.enter_context(source.reading())
        retention, discarded = Retention(ledger), list[Fact]()
        for trial in ledger.trials:
            for fact in retention.review(trial, keep):
                fact.time = ledger.time
                ledger.apply(fact)
                discarded.append(fact)
        # Before the commit, for which a full disk has no room. A controller copes with a lost one.
        checkpoints = CheckpointFolders(folder)
        unheld = set(checkpoints.stored()) - ledger.holders.keys()
        sizes = {path: _size(folder / path) for path in unheld}
        for path in unheld:
            checkpoints.remove(path)
        try:
            if discarded:
                with closing(RecordWriter(folder)) as record:
                    record.commit(discarded)
        except OSError as error:
            raise FolderError(f"{folder} can't be written to: {error}.") from None
        return len(sizes), sum(sizes.values()), len(ledger.holders)


def _size(checkpoint: Path) -> int:
    return sum(file.stat().st_size for file in checkpoint.rglob("*") if file.is_file())
