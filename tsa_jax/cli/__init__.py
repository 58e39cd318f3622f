"""The `tsa` command. Only `commands` imports JAX, so help and usage errors come at once."""

import contextlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence

from tsa_jax.cli.arguments import parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        with _dying_at_interrupt():
            from tsa_jax.cli import commands
        with warnings.catch_warnings():
            warnings.filterwarnings("always", category=UserWarning, module="tsa_jax")
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            status = commands.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return 130
    except (
        ArithmeticError,
        MemoryError,
        ModuleNotFoundError,
        OSError,
        RuntimeError,
        ValueError,
    ) as error:
        path = getattr(error, "filename", None)
        _say("error", f"{path}: {error.args[1]}" if path else error)
        return 1
    return status


@contextlib.contextmanager
def _dying_at_interrupt() -> Iterator[None]:
    """Imports of compiled modules can swallow KeyboardInterrupt, and have nothing to clean up."""

    def die(*_: object) -> None:
        _say("error", "interrupted")
        os._exit(130)

    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if ours := usual and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, die)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _say(kind: str, message: object) -> None:
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(message))
    print(f"tsa: {kind}: {line}", file=sys.stderr)
