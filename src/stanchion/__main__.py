import sys

from stanchion.cli.main import main

sys.exit(main())
