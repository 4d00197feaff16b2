"""The exceptions that the package raises."""


class CoveyError(Exception):
    """A failure with a stable `code`. docs/errors.md lists the codes."""

    def __init__(self, message: str, code: str) -> None:
        # Both are in `args`, so that the error can cross to another process.
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


class ExportError(CoveyError):
    """A module cannot be exported, or would train differently in Covey."""

    def __init__(self, message: str, code: str = "invalid-model") -> None:
        super().__init__(message, code)
