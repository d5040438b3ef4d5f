"""Which example goes in which row of a batch, which host reads it, and how it reaches a device.

An *example* is an index into the dataset. A *row* is an index into the global batch. A *block* is
the run of rows that one device holds. A *form* is a batch's nesting, shapes and dtypes.
"""
