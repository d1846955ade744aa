"""The two ways in which a job ends early without a bug."""


class UserError(ValueError):
    """Bad input. The message is one line that names the cause and the fix.

    Commands print it without a traceback; to library callers it is a `ValueError`.
    """


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


class Stopped(SystemExit):
    """A signal ended the job, and so ends its sweep."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal = signal_number
