"""Whether a sweep that has ended counts as a failure."""

from tunery.analysis.outcomes import causes
from tunery.api.trial import Source
from tunery.display.text import short_path
from tunery.engine.appearance import has_succeeded
from tunery.model import layout
from tunery.model.errors import SweepError
from tunery.model.units import counted


def raise_if_failed(source: Source) -> None:
    with source.reading() as sweep_state:
        if (closed := sweep_state.closed) and closed.ending == "refused":
            raise SweepError(f"{closed.reason}\n\n{closed.error}".rstrip())
        found = causes(sweep_state.trials)
        is_aborted = sweep_state.closed is not None and sweep_state.closed.ending == "aborted"
        if not found or (has_succeeded(sweep_state) and not is_aborted):
            return
        first = sweep_state.trial(min(cause.trials[0] for cause in found))
        failed = counted(sweep_state.counts["failed"], "trial")
    lines = [f"no trial succeeded: {failed} failed. The first was trial {first.id}: {first.reason}"]
    if first.error.strip():
        lines += ["", first.error.rstrip(), ""]
    if source.folder and (log := source.folder / layout.log_of(first.id)).exists():
        lines.append(f"Its output is in {short_path(log)}.")
    raise SweepError("\n".join(lines).rstrip())
