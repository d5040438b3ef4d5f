"""The errors that a training script may want to tell apart. Bad arguments raise ValueError."""


class DisagreementError(ValueError):
    """Hosts differ in something that must be the same on all of them. Every host raises it."""


class ReadError(RuntimeError):
    """This host could not read its data. The source's own exception is the cause."""


class PeerError(RuntimeError):
    """Another host failed. That host raises the original exception."""
