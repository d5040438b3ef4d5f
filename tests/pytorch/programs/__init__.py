"""Run on each host by the tests, in .venv-torch."""
