"""What can go wrong between ranks."""

from ..dialects.errors import PirkitError


class CommunicationError(PirkitError, RuntimeError):
    """A call's arguments are wrong, or the ranks' calls do not belong together."""


class CollectiveTimeout(CommunicationError, TimeoutError):
    """A collective or a transfer did not complete in its group's time."""


class RankFailed(PirkitError, RuntimeError):
    """A rank raised, exited or was killed, and its job has been ended. The message holds its traceback."""
