"""The entry point of `python -m tunery`, which does the same as the `tunery` command."""

from tunery.cli.main import main

raise SystemExit(main())
