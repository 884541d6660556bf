"""`serve`."""

from __future__ import annotations

import ipaddress
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from parfocal.api.predict import load
from parfocal.core.errors import BadInputError
from parfocal.core.extras import needs_extra
from parfocal.core.io.files import PathLike
from parfocal.core.messages import log

if TYPE_CHECKING:
    from parfocal.config.draft import Overrides


@dataclass(frozen=True)
class ServeResult:
    url: str


def serve(
    model: PathLike, overrides: Overrides = (), *, host: str = "127.0.0.1", port: int = 8000, trust_code: bool = False
) -> ServeResult:
    """Answer `POST /predict` and `/embed` over HTTP, with a page at `/`, until Ctrl-C. Port 0 is any free one."""
    try:
        import python_multipart  # noqa: F401 (Starlette would miss it only at the first form)
        import uvicorn

        from parfocal.serving.app import application
    except ImportError as error:
        raise BadInputError(needs_extra("parfocal serve", "serve")) from error
    loaded, is_v6 = load(model, overrides, trust_code=trust_code), ":" in host
    try:
        listening = socket.create_server((host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise BadInputError(f"Cannot listen on {host}, port {port}: {error}. Try another --port or --host.") from error
    with listening, suppress(KeyboardInterrupt):
        (address, port), name = listening.getsockname()[:2], f"[{host}]" if is_v6 else host
        if not (is_loopback := ipaddress.ip_address(address).is_loopback):
            log.warning("Anyone who can reach this machine can use the model: there is no login and no encryption.")
        app = application(loaded, ["localhost", "127.0.0.1", name] if is_loopback else ["*"])
        log.info(f"Serving {loaded.name} at http://{name}:{port}/ until Ctrl-C.")
        uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off")).run([listening])
    return ServeResult(f"http://{name}:{port}/")
