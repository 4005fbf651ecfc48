"""Pretrained sentence encoders, through the optional package sentence-transformers."""

import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from recommender.errors import InputError, quoted

_REMEMBERED_BYTES = 512 << 20
_LEAST_VERSION = 6  # version 5 runs the code in a local folder, whatever `trust_remote_code` says


class SentenceModel:
    """A sentence encoder with a cache, because a title repeats in every row of its item."""

    def __init__(self, name: str, revision: str | None, field: str) -> None:
        _require_package(field)
        from sentence_transformers import SentenceTransformer
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        try:
            # Neither a model's own code nor a pickle of its weights is run.
            self._model = SentenceTransformer(
                name,
                revision=revision,
                device="cpu",
                trust_remote_code=False,
                model_kwargs={"use_safetensors": True},
            )
        except (OSError, ValueError, ImportError) as error:
            raise _unloadable(name, error, field) from None
        self._vectors: dict[str, np.ndarray] = {}
        self._bytes = 0
        self._lock = threading.Lock()  # its tokenizer is not thread-safe

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        with self._lock:
            if self._bytes > _REMEMBERED_BYTES:
                self._vectors.clear()
                self._bytes = 0
            new = [text for text in dict.fromkeys(texts) if text not in self._vectors]
            if new:
                vectors = self._model.encode(
                    new, normalize_embeddings=True, show_progress_bar=False
                )
                self._vectors.update(zip(new, vectors, strict=True))
                self._bytes += vectors.nbytes + sum(map(len, new))
            return [self._vectors[text] for text in texts]


@cache
def sentence_model(name: str, revision: str | None, field: str) -> SentenceModel:
    """Return the model, loading it once. `field` is the job-file key that errors name."""
    return SentenceModel(name, revision, field)


def hub_revision(name: str, field: str) -> str:
    """Return the current commit of a Hugging Face hub model, or the cached one when offline."""
    _require_package(field)
    from huggingface_hub import hf_hub_download

    try:
        # The cache keeps each commit's files in a folder that is named after the commit.
        return Path(hf_hub_download(name, "config.json")).parent.name
    except (OSError, ValueError) as error:
        raise _unloadable(name, error, field) from None


def _require_package(field: str) -> None:
    try:
        from sentence_transformers import __version__ as installed
    except ImportError:
        installed = "0"
    if int(installed.partition(".")[0]) < _LEAST_VERSION:
        command = f'pip install "sentence-transformers>={_LEAST_VERSION}"'
        raise InputError(f"needs shardrec's `text` extra. Run `{command}`.", field)


def _unloadable(name: str, error: Exception, field: str) -> InputError:
    reason = str(error).partition("\n")[0]
    return InputError(f"{quoted(name)} cannot be loaded: {reason}", field)
