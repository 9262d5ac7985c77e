import sys

from aegislib.cli import main

sys.exit(main())
