"""`recbole-mooc train`, under the name and with the flags of RecBole's run_recbole.py."""

import sys

from recbole_mooc.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
