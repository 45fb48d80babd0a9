from tunery.cli.main import main

raise SystemExit(main())
