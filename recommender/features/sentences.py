"""Pretrained sentence encoders, through the optional package sentence-transformers."""

import threading
from collections.abc import Sequence
from functools import cache

import numpy as np

from recommender.errors import InputError, quoted

_REMEMBERED_BYTES = 512 << 20


class SentenceModel:
    """Remembers what it has encoded: a title comes again with each of its item's rows."""

    def __init__(self, name: str, field: str) -> None:
        try:
            from sentence_transformers import SentenceTransformer
            from transformers.utils.logging import disable_progress_bar
        except ImportError:
            message = "needs shardrec's `text` extra. Run `pip install sentence-transformers`."
            raise InputError(message, field) from None
        disable_progress_bar()
        try:
            # Neither a model's own code nor a pickle of its weights is run.
            self._model = SentenceTransformer(
                name, device="cpu", trust_remote_code=False, model_kwargs={"use_safetensors": True}
            )
        except (OSError, ValueError, ImportError) as error:
            reason = str(error).partition("\n")[0]
            raise InputError(f"{quoted(name)} cannot be loaded: {reason}", field) from None
        self._vectors: dict[str, np.ndarray] = {}
        self._bytes = 0
        self._lock = threading.Lock()  # its tokenizer is not safe for threads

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
def sentence_model(name: str, field: str) -> SentenceModel:
    """`field` is the job-file key that errors name."""
    return SentenceModel(name, field)
