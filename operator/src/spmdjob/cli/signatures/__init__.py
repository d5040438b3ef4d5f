"""Each verb's flags and help. Heavy imports wait until it runs, so that --help answers at once."""
