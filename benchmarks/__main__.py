"""Run every benchmark, or the named ones: python -m benchmarks [NAME ...]

A benchmark with several measures runs some of them as NAME:MEASURE,MEASURE.
"""

import importlib
import os
import pkgutil
import platform
import sys
from importlib.metadata import version
from pathlib import Path

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"

modules = pkgutil.iter_modules([str(Path(__file__).parent)])
known = [module.name for module in modules if not module.name.startswith("_")]
asked = [word.partition(":")[::2] for word in sys.argv[1:] or known]
if unknown := [name for name, _ in asked if name not in known]:
    sys.exit(f"there is no benchmark {', '.join(unknown)}; choose from {', '.join(known)}")

print(f"{os.cpu_count()} cores, Python {platform.python_version()}, jax {version('jax')}")
for name, measures in asked:
    benchmark = importlib.import_module(f"benchmarks.{name}")
    offered, chosen = getattr(benchmark, "MEASURES", ()), measures.split(",") if measures else []
    if unknown := [measure for measure in chosen if measure not in offered]:
        choices = f"choose from {', '.join(offered)}" if offered else "it runs only as a whole"
        sys.exit(f"{name} has no measure {', '.join(unknown)}; {choices}")
    print(f"\n## {name} (load average {os.getloadavg()[0]:.1f} at the start)\n", flush=True)
    benchmark.main(*chosen)
