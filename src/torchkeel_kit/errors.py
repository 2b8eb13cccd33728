"""The kit's errors. Each says its cause and remedy in one message, and carries an exit status."""

from .masking import mask


class KeelError(Exception):
    """The artifact or the build is at fault."""

    exit_status = 1

    def __str__(self) -> str:
        return mask(super().__str__())


class InputError(KeelError):
    """The input or the call could not be used."""

    exit_status = 2
