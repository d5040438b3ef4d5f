"""From a manifest to a job that is on all its machines, or to one message that says why not."""
