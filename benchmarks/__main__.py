"""The headline tables: overhead beside other tracers, and enforcement and slowdown beside other budget libraries."""

import subprocess
import sys

for benchmark in sys.argv[1:] or ["overhead", "enforcement", "fits"]:
    subprocess.run([sys.executable, "-m", f"benchmarks.{benchmark}"], check=True)
    print()
