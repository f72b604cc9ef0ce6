"""The one line that a user gets when an optional library is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from podwall.base.errors import InputError


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a missing import inside the block into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{feature} needs the package '{error.name}': install podwall[{extra}]."
        ) from None
