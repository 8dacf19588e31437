"""`python -m warmkiln` is the `warmkiln` command."""

import sys

from warmkiln.cli import main

sys.exit(main())
