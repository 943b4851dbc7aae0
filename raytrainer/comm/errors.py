"""What a collective raises."""


class GroupBrokenError(BaseException):
    """A peer is lost. Like a cancellation, this passes through users' `except Exception`."""
