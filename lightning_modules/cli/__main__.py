"""`python -m lightning_modules.cli`."""

import sys

from lightning_modules.cli import main

sys.exit(main())
