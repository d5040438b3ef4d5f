"""What `spmdjob doctor` makes of what it reads from a cluster. No I/O."""
