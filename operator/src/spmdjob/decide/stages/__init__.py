"""An attempt's four stages: waiting, starting, running and stopping."""
