"""The `spmdjob` command: `main` has its flags, `verbs` do the I/O, and `views` the wording."""
