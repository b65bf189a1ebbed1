"""`python -m torchal`."""

import sys

if not sys.flags.safe_path:
    # Python put the current folder first, where a colleague's torch.py would be run.
    del sys.path[0]

from torchal.cli import main

main()
