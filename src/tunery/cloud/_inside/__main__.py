"""The command of every launched job: `python -m tunery.cloud._inside`."""

from tunery.cloud._inside.main import main

raise SystemExit(main())
