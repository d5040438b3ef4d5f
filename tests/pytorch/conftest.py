"""These tests run in .venv and start their hosts in .venv-torch. `inside/` runs there itself."""

import importlib.util

collect_ignore = [] if importlib.util.find_spec("torch_xla") else ["inside"]
