"""`python -m covey` is the `covey` command."""

import sys

from ._command import main

sys.exit(main())
