"""Optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Add the install command to an import that fails inside."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with the extra '{extra}': run "
            f"pip install 'tsa-jax[{extra}]'",
            name=error.name,
        ) from error
