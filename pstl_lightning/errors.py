"""The error that users can mend themselves."""


class InputError(ValueError):
    """A file or option is wrong. The message names it and the remedy; the CLI prints it with no traceback."""
