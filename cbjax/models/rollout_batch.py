"""`RolloutBatch`: completions as the arrays of fixed shape that a trainer takes."""

import dataclasses

import jax
from jaxtyping import Bool, Float, Int

from cbjax.models.rollout_images import RolloutImages
from cbjax.models.vision import NDArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutBatch:
    """Completions in rows, as a pytree. Any slice of its rows is a batch too.

    A row has segments end to end, and then padding. A segment is a prompt and one output, or with
    `shares_prompts` several outputs.

    Attributes:
        is_output: True for the sampled tokens.
        logprobs: The sampled ones, and 0 outside outputs. None if the completions have none.
        versions: The version of the weights that sampled a token, and 0 outside outputs.
        index: The place of a token's completion in `pack`'s list, and 0 outside outputs.
        positions: A token's position in its completion's prompt and output, and 0 in padding.
        previous: The column of the token before it there, from which it is predicted.
        seen_until: The column after the last token that attends to it.
        segments: The number of its segment in the row.
        routed_experts: -1 where the router chooses. None if the completions have none.
        model_args: By name, each segment's value.
        images: None if the completions have none.
    """

    token_ids: Int[NDArray, "rows length"]
    is_output: Bool[NDArray, "rows length"]
    logprobs: Float[NDArray, "rows length"] | None
    versions: Int[NDArray, "rows length"]
    index: Int[NDArray, "rows length"]
    positions: Int[NDArray, "rows length"]
    previous: Int[NDArray, "rows length"]
    seen_until: Int[NDArray, "rows length"]
    segments: Int[NDArray, "rows length"]
    routed_experts: Int[NDArray, "rows length expert_layers top_k"] | None
    model_args: dict[str, NDArray]
    shares_prompts: bool = dataclasses.field(metadata={"static": True})
    images: RolloutImages | None = None
