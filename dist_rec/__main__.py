from dist_rec.cli import main

raise SystemExit(main())
