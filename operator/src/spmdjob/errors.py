"""What the client raises, and the command turns into an exit code."""


class SPMDJobError(Exception):
    """The message says what is wrong, and the fix."""


class Invalid(SPMDJobError):
    """The manifest, or what was asked for, is wrong."""


class NotFound(Invalid):
    """There is no such job, or no longer."""


class AlreadyExists(Invalid):
    """Another job has the name."""


class ClusterError(SPMDJobError):
    """The cluster cannot be reached, does not have spmdjob installed, or refuses the caller."""


class NoCluster(ClusterError):
    """There is no kubeconfig."""
