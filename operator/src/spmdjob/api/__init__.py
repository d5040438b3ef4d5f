"""The SPMDJob resource: its models, the hardware that it can name, and its CRD. No I/O."""
