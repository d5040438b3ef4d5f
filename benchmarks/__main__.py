"""Run every benchmark, or the named ones: python -m benchmarks [NAME ...]"""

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
names = sys.argv[1:] or known
if unknown := [name for name in names if name not in known]:
    sys.exit(f"there is no benchmark {', '.join(unknown)}; choose from {', '.join(known)}")

print(f"{os.cpu_count()} cores, Python {platform.python_version()}, jax {version('jax')}")
for name in names:
    print(f"\n## {name} (load average {os.getloadavg()[0]:.1f} at the start)\n", flush=True)
    importlib.import_module(f"benchmarks.{name}").main()
