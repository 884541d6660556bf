"""An exported file, run in ONNX Runtime."""

from pathlib import Path

from parfocal.core.errors import BadInputError, first_line
from parfocal.core.system.processes import usable_cores
from parfocal.data.dataset import Values
from parfocal.models.metadata import METADATA_KEY, ModelMetadata

INPUT = "images"


def is_export(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and path.is_file()


class OnnxSession:
    def __init__(self, path: Path, *, threads: int | None = None, optimized: Path | None = None) -> None:
        """`optimized` gets the graph that really runs."""
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or usable_cores()
        options.optimized_model_filepath = str(optimized or "")
        options.log_severity_level = 3
        options.add_session_config_entry(
            "session.force_spinning_stop", "1"
        )  # between calls the decoder needs the cores
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise BadInputError(f"{path} is not a model that ONNX Runtime can load: {first_line(error)}") from error
        text = self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        if text is None:
            raise BadInputError(f"{path} was not exported by Parfocal: it does not hold its classes and preprocessing.")
        self.metadata = ModelMetadata.from_json(text, path)
        if (settings := self.metadata.quantization) and settings.signed_storage and settings.may_saturate:
            options.add_session_config_entry("session.x64quantprecision", "1")  # such a file is for other hardware
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(self, images: Values) -> list[Values]:
        """From normalised images to the metadata's `outputs`."""
        return list(self._session.run(list(self.metadata.outputs), {INPUT: images}))
