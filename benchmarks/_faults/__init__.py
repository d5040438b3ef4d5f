"""Jobs that fail on request, and what their scripts note, for the benchmarks of recovery."""
