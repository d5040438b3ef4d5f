"""How a process joins its job, and leaves it on an exception. The hook and `spmd` both use this.

A process may hold this package twice, and of two releases: the hook's, which is loaded under
another name, and `spmd`'s. So imports here are relative, no module keeps any state, and all that
one copy does must be safe on top of the other's. It imports no framework, but acts on one that its
caller has imported.
"""
