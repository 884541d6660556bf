"""Libraries that only some users need."""


def needs_extra(what: str, extra: str) -> str:
    return f"{what} needs an extra, which this installs: pip install 'parfocal[{extra}]'"
