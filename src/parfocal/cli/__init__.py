"""The `parfocal` command: a thin layer over the package's functions."""

from parfocal.cli import reporting as reporting  # adds its command
from parfocal.cli.commands import app


def main() -> None:
    app(prog_name="parfocal")
