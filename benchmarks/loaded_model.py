"""One image through a loaded model beside plain timm and plain ONNX Runtime, and a search of a large gallery.

    python benchmarks/loaded_model.py RUN IMAGE [--entries 1000000]

Each side opens the file, prepares it, and finds the likeliest class with its score.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from measuring import measured
from PIL import Image

import parfocal

ROUNDS, CALLS = 15, 10


def ratio(work, ours, theirs):
    def seconds(side):
        time.sleep(0.1)  # for the other side's threads to stop spinning
        side()
        start = time.perf_counter()
        for _ in range(CALLS):
            side()
        return (time.perf_counter() - start) / CALLS

    pairs = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS)]
    own, share = statistics.median(one for one, _ in pairs), statistics.median(one / other for one, other in pairs)
    print(f"| {work} | {own * 1e3:.1f} ms | {share:.2f} × |", flush=True)


def main(run, image, entries, folder):
    parfocal.export(run, output=f"{folder}/model/")
    file = folder / "model/model.onnx"
    network = timm.create_model(f"local-dir:{folder}/model", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    of_run, of_file = parfocal.load(run), parfocal.load(file)
    steps = of_file.metadata.preprocessing

    @torch.inference_mode()
    def in_timm():
        return network(transform(Image.open(image).convert("RGB"))[None]).softmax(1).max(1)

    def in_runtime():
        pixels = np.asarray(Image.open(image).convert("RGB").resize(steps.size[::-1], steps.filter), np.float32)
        images = ((pixels / 255 - np.float32(steps.mean)) / np.float32(steps.std)).transpose(2, 0, 1)[None]
        powers = np.exp(session.run(["logits"], {"images": images})[0])
        return (powers / powers.sum()).max()

    print("| Model | One image | Of the plain time |\n|---|---|---|")
    ratio("The run, beside timm", lambda: of_run.predict(image), in_timm)
    ratio("Its export, beside ONNX Runtime", lambda: of_file.predict(image), in_runtime)
    seconds = statistics.median(measured(["-m", "parfocal", "predict", file, image]).seconds for _ in range(5))
    print(f"`parfocal predict` on the export takes {seconds:.2f} s.", flush=True)
    if entries:
        of_file.embed(image, output=folder / "one.npz")
        measured(["-c", f"import loaded_model; loaded_model.enlarge({str(folder)!r}, {entries})"])
        command = ["-m", "parfocal", "predict", file, image, "--top", 10, "--gallery"]
        search, size = measured([*command, folder / "many.npz"]), (folder / "many.npz").stat().st_size / 1e9
        print(
            f"Searching {entries:,} entries of {size:.2f} GB takes {search.seconds:.0f} s and {search.memory:.2f} GB."
        )


def enlarge(folder, entries):
    with np.load(Path(folder, "one.npz")) as one:
        shape = entries, one["embeddings"].shape[1]
        many = {
            **dict.fromkeys(["paths", "files"], np.array([f"{row // 10}/{row}.jpg" for row in range(entries)])),
            "identities": (np.arange(entries) // 10).astype("U7"),
            "embeddings": np.random.default_rng(0).standard_normal(shape, np.float32),
        }
        np.savez(Path(folder, "many.npz"), **(dict(one) | many))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--entries", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(options.run, options.image, options.entries, Path(scratch))
