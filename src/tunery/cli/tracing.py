"""`tunery timeline`."""

import sys
from argparse import Namespace

import msgspec

from tunery.analysis.timeline import Timeline
from tunery.analysis.trace import chrome_trace
from tunery.api.opening import open_sweep
from tunery.cli.files import write_file
from tunery.cli.output import print_bytes
from tunery.display.text import printable, write


def timeline(arguments: Namespace) -> int:
    folded = Timeline()
    source = open_sweep(arguments.folder, folded.observe)
    with source.reading() as sweep_state:
        trace = chrome_trace(
            folded, sweep_state.time, "running" if source.is_live else "interrupted"
        )
    text = msgspec.json.encode(trace) + b"\n"
    if arguments.output is None:
        print_bytes(text)
    else:
        write_file(arguments.output, text)
        where = printable(arguments.output)
        write([f"Wrote {where}. Open it in Perfetto, or at chrome://tracing."], sys.stderr)
    return 0
