"""The error that users can act on."""


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and the way out."""
