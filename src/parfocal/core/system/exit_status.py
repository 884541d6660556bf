"""How a child process ended, in words."""

import signal


def how_it_ended(code: int) -> str:
    if code >= 0:
        return f"ended with exit code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")
