"""The `spmdjob` command. Each verb has a file, imported only when it is used."""
