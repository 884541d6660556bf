"""The `parfocal` command: a thin layer over the package's functions."""

from parfocal.cli.commands import app


def main() -> None:
    app(prog_name="parfocal")
