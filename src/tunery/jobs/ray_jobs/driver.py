"""The entrypoint of a Ray job, which runs on the cluster.

It runs the job's command on its own node, or once in each bundle of a placement group.
"""

import argparse
import json
import signal
import threading
from functools import partial

from tunery.jobs import supervision
from tunery.jobs.ray_jobs import node


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--restart", action="store_true")
    parser.add_argument("--bundles", type=json.loads)
    parser.add_argument("--grace", type=float)
    parser.add_argument("argv", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    argv, stopped = options.argv[1:], threading.Event()

    if options.bundles:
        from tunery.jobs.ray_jobs import replicas

        replicas.connect()
        run = partial(replicas.run, options.bundles, argv, options.grace, stopped.is_set)
    elif problem := node.missing_libraries_error():
        supervision.log_message(problem)
        return 1
    else:
        # Ray signals every process of a job that it stops, so there is nothing to pass on.
        run = partial(supervision.run_program, argv, node.environment())
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    return supervision.with_restarts(run, lambda: options.restart and not stopped.is_set())


if __name__ == "__main__":
    supervision.exit_as(main())
