"""The trainer behind the `ndsgd` command. Its modules need the `train` extra."""


class InputError(ValueError):
    """A fault in the user's data, options or run folder; the command prints it without a trace."""


class Diverged(InputError):
    """The loss stopped being finite."""
