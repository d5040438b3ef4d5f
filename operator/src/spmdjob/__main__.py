"""`python -m spmdjob` is the `spmdjob` command."""

from spmdjob.cli.main import main

main()
