"""Whether a sweep that has ended counts as a failure."""

from tunery.analysis.failures import causes
from tunery.api.trial import Source
from tunery.core.appearance import has_succeeded
from tunery.display.text import short_path
from tunery.model import layout
from tunery.model.errors import SweepError
from tunery.model.units import counted


def raise_if_failed(source: Source) -> None:
    with source.reading() as ledger:
        if (closed := ledger.closed) and closed.ending == "refused":
            raise SweepError(f"{closed.reason}\n\n{closed.error}".rstrip())
        found = causes(ledger.trials)
        is_aborted = ledger.closed is not None and ledger.closed.ending == "aborted"
        if not found or (has_succeeded(ledger) and not is_aborted):
            return
        first = ledger.trial(min(cause.trials[0] for cause in found))
        failed = counted(ledger.counts["failed"], "trial")
    lines = [f"no trial succeeded: {failed} failed. The first was trial {first.id}: {first.reason}"]
    if first.error.strip():
        lines += ["", first.error.rstrip(), ""]
    if source.folder and (log := source.folder / layout.log_of(first.id)).exists():
        lines.append(f"Its output is in {short_path(log)}.")
    raise SweepError("\n".join(lines).rstrip())
