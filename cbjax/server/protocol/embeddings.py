"""The body of a request to `/v1/embeddings`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, StrictInt

from cbjax.engine.pooling import PoolingMethod
from cbjax.server.protocol.common import UNUSED_FIELDS, EngineBody
from cbjax.server.protocol.completions import as_prompts


class EmbeddingBody(EngineBody):
    """The body of a request to `/v1/embeddings`."""

    ignored = UNUSED_FIELDS
    neutral: ClassVar = {"priority": 0}

    input: Annotated[Any, AfterValidator(as_prompts)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = None
    add_special_tokens: bool = True
    pooling: PoolingMethod = "last"
    normalize: bool = True
