from attn_qa.cli import main

raise SystemExit(main())
