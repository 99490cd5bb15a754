"""`python -m vkinfer`."""

import sys

from vkinfer.main import main

sys.exit(main())
