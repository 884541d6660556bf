"""The routes. A request brings an image's bytes and nothing else: no path or address in it is ever read."""

import base64
import io
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from importlib import resources
from typing import Any

import anyio
from python_multipart.exceptions import FormParserError
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.io.plain import plain
from parfocal.core.system.processes import usable_cores
from parfocal.data.decode.decoder import open_image
from parfocal.prediction.heat_map_files import explained
from parfocal.prediction.images import InMemory
from parfocal.prediction.model import Model

MOST_BYTES = 32 << 20
MOST_PIXELS = 64_000_000
"""A small file can unpack to gigabytes."""
_MOST_AT_WORK = 4
_FILES = {"/": ("index.html", "text/html"), "/page.js": ("page.js", "text/javascript")}
_POLICY = "default-src 'none'; script-src 'self'; connect-src 'self'; img-src data:; style-src 'unsafe-inline'"

Work = Callable[[bytes, Request], Any]
Endpoint = Callable[[Request], Awaitable[Response]]


def application(model: Model, hosts: Sequence[str]) -> Starlette:
    """`hosts` are the names that it answers to, so that no web page reaches it under a name of that page's own."""
    at_work = anyio.CapacityLimiter(min(_MOST_AT_WORK, usable_cores()))

    def predict(image: bytes, request: Request) -> Any:
        if model.metadata.predictor(1, None) is None:
            raise BadInputError("This model has no classes to predict. POST /embed gives an image's embedding.")
        top = request.query_params.get("top", "1")
        if not (top.isdecimal() and len(top) < 10):
            raise BadInputError("top should be a whole number.")
        (prediction,) = model.predict(image, top=int(top))
        answer = plain(prediction) | {"path": None}
        if request.query_params.get("explain") in ("true", "1"):
            picture, peak = explained(model.explainer(model.predictor()), InMemory([image]), 0)
            picture.save(encoded := io.BytesIO(), "png")
            address = f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
            answer["heat_map"] = {"image": address, "peak": peak}
        return answer

    def embed(image: bytes, _: Request) -> Any:
        return {"embedding": plain(model.embed(image).embeddings[0].tolist())}

    def on_image(work: Work) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            image = await _upload(request)
            return JSONResponse(await anyio.to_thread.run_sync(_checked, work, image, request, limiter=at_work))

        return endpoint

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok", "task": model.metadata.task, "classes": len(model.metadata.classes)})

    routes = [
        Route("/predict", on_image(predict), methods=["POST"]),
        Route("/embed", on_image(embed), methods=["POST"]),
        Route("/health", health),
        *(Route(path, _file) for path in _FILES),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False)],
        exception_handlers=dict.fromkeys(
            (HTTPException, BadInputError, MultiPartException, FormParserError, ClientDisconnect), _refusal
        ),
    )


async def _file(request: Request) -> Response:
    name, kind = _FILES[request.scope["path"]]
    headers = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff"}
    return Response(resources.files(__package__).joinpath(name).read_bytes(), media_type=kind, headers=headers)


async def _upload(request: Request) -> bytes:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return b"".join([chunk async for chunk in _bounded(request)])
    form = await MultiPartParser(request.headers, _bounded(request), max_files=1, max_fields=16).parse()
    try:
        if not isinstance(file := form.get("file"), UploadFile):
            raise BadInputError("The form has no file in its field `file`. With curl: -F file=@photo.jpg")
        return await file.read()
    finally:
        await form.close()


async def _bounded(request: Request) -> AsyncGenerator[bytes]:
    size = 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > MOST_BYTES:
            raise HTTPException(413, f"The upload is larger than {MOST_BYTES >> 20} MB.")
        yield chunk


def _checked(work: Work, image: bytes, request: Request) -> Any:
    try:
        with open_image(io.BytesIO(image)) as header:
            pixels = header.width * header.height
    except Exception as error:  # Pillow's readers raise many kinds
        cause = first_line(error).rstrip(".")
        raise BadInputError(f"The upload cannot be read: {cause}. Send the bytes of an image.") from error
    if pixels > MOST_PIXELS:
        raise HTTPException(413, f"The image has {pixels:,} pixels, and the limit is {MOST_PIXELS:,}.")
    return work(image, request)


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": str(error)}, 400)
