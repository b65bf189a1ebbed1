"""Run a command on one thread, and print its seconds, peak megabytes and output as JSON.

A child inherits its parent's peak memory, so the parent has to be as small as this one.
"""

import json
import os
import resource
import subprocess
import sys
import time

one_thread = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
began = time.perf_counter()
printed = subprocess.check_output(sys.argv[1:], env=os.environ | one_thread, text=True)
seconds = time.perf_counter() - began
unit = 2**20 if sys.platform == "darwin" else 2**10
print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / unit, printed]))
