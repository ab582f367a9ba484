"""`/v1/embeddings`."""

import base64
import itertools
from typing import Any

import numpy as np

from cbjax.engine.pooling import embedding_job
from cbjax.outputs import Delta, in_order
from cbjax.request import Request
from cbjax.server.calls import Call, Served, check_succeeded
from cbjax.server.encoding import LazyList
from cbjax.server.errors import bad
from cbjax.server.protocol.common import Json
from cbjax.server.protocol.embeddings import EmbeddingBody

SMALLEST_NORM = 1e-12  # As in PyTorch's `normalize`, so that a vector of zeros stays one.


class EmbeddingCall(Call):
    """A request to `/v1/embeddings`."""

    def __init__(self, content: Any, served: Served) -> None:
        body = EmbeddingBody.parse(content)
        super().__init__(body, served)
        width = served.inputs.checkpoint.config.hidden_size
        if body.dimensions not in (None, width):
            raise bad("dimensions", f"dimensions must be the model's {width}; or leave it out")
        self.samples = len(body.input)
        self._body = body

    def whole(self, results: list[tuple[Request, Delta]]) -> Json:
        completions = in_order(delta for _, delta in results)
        for done in completions:
            check_succeeded(done, f"input {done.prompt_index}")
        vectors = self._job.results(completions)
        tokens = sum(len(request.prompt_ids) for request in self.requests)
        return {
            "object": "list",
            "model": self.model_name,
            "data": LazyList(itertools.starmap(self._item, enumerate(vectors))),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _new_requests(self) -> list[Request]:
        body = self._body
        self._job = embedding_job(
            self.served.inputs,
            body.input,
            body.pooling,
            None,
            self.adapter,
            body.add_special_tokens,
        )
        return self._job.requests

    def _item(self, index: int, vector: np.ndarray) -> Json:
        if self._body.normalize:
            vector = vector / max(float(np.linalg.norm(vector)), SMALLEST_NORM)
        item = {"object": "embedding", "index": index}
        if self._body.encoding_format == "float":
            return item | {"embedding": vector.tolist()}
        return item | {"embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode()}
