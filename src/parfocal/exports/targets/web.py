"""onnxruntime-web, for browsers. Node.js runs the same WebAssembly to verify the file."""

import base64
import json
import shutil
import subprocess
import tempfile
from dataclasses import replace
from importlib import resources
from pathlib import Path
from string import Template

import numpy as np
import torch
from torch import Tensor

from parfocal.core.errors import BadInputError, RunFailedError, first_line
from parfocal.core.io.cache import built_once
from parfocal.core.io.export_files import page_of
from parfocal.core.io.outputs import Output
from parfocal.core.messages import log
from parfocal.exports.targets.onnxruntime import OnnxRuntime
from parfocal.exports.targets.target import Operators, Target
from parfocal.exports.verification import Model
from parfocal.exports.with_preprocessing import preprocessing_model
from parfocal.exports.writer import DEFAULT_OPSET
from parfocal.models.metadata import ModelMetadata

PACKAGE = "onnxruntime-web@1.31.1"
_LIBRARY = ("ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm")
_SECONDS_TO_INSTALL = 300
_OWN_FILES = resources.files(__package__)


class Web(Target):
    name, verified_in = "web", "onnxruntime-web"

    def __init__(self) -> None:
        super().__init__()
        self._node, npm = shutil.which("node"), shutil.which("npm")
        if not (self._node and npm):
            raise BadInputError("--target web runs the file in Node.js. Install that, with npm.")
        self._library = built_once("web", PACKAGE, PACKAGE, lambda folder: _fetch_library(npm, folder))
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))

    def output(self, path: Path, weights: Path, *, overwrite: bool) -> Output:
        usual = super().output(path, weights, overwrite=overwrite)
        return replace(usual, companions=_LIBRARY, editable=[page_of(path).name])

    def finish(self, path: Path, metadata: ModelMetadata, *, with_preprocessing: bool) -> None:
        super().finish(path, metadata, with_preprocessing=with_preprocessing)
        # A canvas would resize in its own way, so the page brings the preprocessing along where the file has none.
        front = (
            b""
            if with_preprocessing
            else preprocessing_model(metadata.preprocessing, DEFAULT_OPSET).SerializeToString()
        )
        about = {
            "file": path.name,
            "front": base64.b64encode(front).decode(),
            "names": metadata.head_names,
            "activation": metadata.activation,
            "background": metadata.preprocessing.background,
        }
        page = Template(_OWN_FILES.joinpath("web.html").read_text("utf-8"))
        page_of(path).write_text(
            page.safe_substitute(about=json.dumps(about).replace("<", "\\u003c")), encoding="utf-8"
        )
        for name in _LIBRARY:
            shutil.copyfile(self._library / name, path.with_name(name))

    def load(self, path: Path, threads: int | None = None) -> Model:
        """Always on one thread, as in a page without special headers."""
        script, exchange = self.enter_context(resources.as_file(_OWN_FILES / "web.mjs")), self._scratch / "input"
        command = list(map(str, [self._node, script, *(self._library / name for name in _LIBRARY), path, exchange]))
        pipe = subprocess.PIPE
        node = self.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8"))

        def answer() -> list[Tensor]:
            assert node.stdout is not None
            said = json.loads(node.stdout.readline() or '{"error": "Node.js has ended"}')
            if "error" in said:
                raise RunFailedError(f"onnxruntime-web cannot run the file: {first_line(Exception(said['error']))}")
            return [
                torch.tensor(np.frombuffer(base64.b64decode(one["data"]), np.float32)).view(one["dims"])
                for one in said["outputs"]
            ]

        def run(images: Tensor) -> list[Tensor]:
            images.contiguous().numpy().tofile(exchange)
            print(json.dumps(images.shape), file=node.stdin, flush=True)
            return answer()

        answer()  # it has read the file
        return run

    def operators(self, path: Path) -> Operators:
        """The same optimiser is at work in both."""
        return OnnxRuntime().operators(path)


def _fetch_library(npm: str, folder: Path) -> None:
    log.info(f"Fetching {PACKAGE} with npm, once.")
    with tempfile.TemporaryDirectory() as scratch:
        command = [npm, "install", "--prefix", scratch, "--ignore-scripts", "--no-audit", "--no-fund", PACKAGE]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True, timeout=_SECONDS_TO_INSTALL)
        except subprocess.SubprocessError as error:
            cause = first_line(Exception(getattr(error, "stderr", None) or error))
            raise RunFailedError(f"npm cannot fetch {PACKAGE}: {cause}") from error
        for name in _LIBRARY:
            shutil.copyfile(Path(scratch, "node_modules/onnxruntime-web/dist", name), folder / name)


TARGET = Web
