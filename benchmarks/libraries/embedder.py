"""all-MiniLM-L12-v2 in sentence-transformers, beside that library's dynamic INT8 export."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer, export_dynamic_quantized_onnx_model

from benchmarks.libraries.racing import calibrate, report, sentence_pairs

NAME = "sentence-transformers/all-MiniLM-L12-v2"


def race(folder: Path) -> None:
    """Calibrate on the sentences of 500 pairs, and score and time the other 1,000 pairs."""
    pairs, original, ours = sentence_pairs(), folder / "float", folder / "ours"
    if not original.exists():
        exported = SentenceTransformer(NAME, backend="onnx")
        exported.save_pretrained(str(original))
        for kind in ("avx512_vnni", "avx2"):
            export_dynamic_quantized_onnx_model(exported, kind, str(original), file_suffix=kind)
    corpus = [text for pair in pairs[:500] for text in pair[:2]]
    pq.write_table(pa.table({"text": corpus}), folder / "corpus.parquet")
    calibrate(original, folder / "corpus.parquet", ours)

    def load(place: Path, file: str) -> SentenceTransformer:
        options = {"file_name": f"onnx/{file}.onnx"}
        return SentenceTransformer(str(place), backend="onnx", model_kwargs=options)

    models = {
        "float": load(original, "model"),
        "its INT8 for VNNI": load(original, "model_avx512_vnni"),
        "its INT8 for AVX2": load(original, "model_avx2"),
        "narrowgauge": load(ours, "model"),
    }
    texts = [text for pair in pairs[500:] for text in pair[:2]]
    embeddings = {name: model.encode(texts) for name, model in models.items()}

    def score(own: np.ndarray) -> str:
        similarities = (own[::2] * own[1::2]).sum(axis=1)
        spearman = spearmanr(similarities, [float(pair[2]) for pair in pairs[500:]]).statistic
        cosine = (own * embeddings["float"]).sum(axis=1).mean()
        return f"Spearman {100 * spearman:.2f}, cosine to float {cosine:.4f}"

    runs = {name: partial(model.encode, texts[:512]) for name, model in models.items()}
    report(runs, {name: score(own) for name, own in embeddings.items()})
