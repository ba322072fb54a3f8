import sys

from recbole_mooc.cli.main import main

sys.exit(main())
