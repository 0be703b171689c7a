from dist_rec.commands.main import main

raise SystemExit(main())
