"""What planning starts from, besides the config, and what it arrives at."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, Self

from cbjax.config import FP8, EngineConfig
from cbjax.planning.adapter_room import Room
from cbjax.planning.buckets import Buckets
from cbjax.planning.image_room import ImageRoom
from cbjax.request import Request
from cbjax.scheduling.kv_layout import KVLayout
from cbjax.scheduling.swap import SwapPlan
from cbjax_kernels import NUM_COUNTERS, FloatSpec, MatmulSpec
from cbjax_kernels.experts.spec import ExpertPacking

AttentionKernel = Literal["decode", "ragged"]
# What can fail a self-check by itself: one of the attention kernels of the layer group with this
# number, another op's kernel, or loops inside CUDA graphs.
KernelPart = tuple[int, AttentionKernel] | Literal["recurrence", "experts", "matmul", "loops"]


class Limits(NamedTuple):
    """The most tokens and requests in a step."""

    tokens: int
    requests: int


@dataclasses.dataclass(frozen=True)
class Overhead:
    """The bytes beside the pool. The peaks belong to different programs, and so never add up.

    `recurrent` and `adapters` are the parts of `slots` for recurrent layers and named adapters.
    """

    slots: int
    layer_peak: int
    head_peak: int
    recurrent: int = 0
    adapters: int = 0

    @property
    def peak(self) -> int:
        return max(self.layer_peak, self.head_peak)

    @property
    def total(self) -> int:
        return self.slots + self.peak

    @property
    def binding_peak(self) -> str:
        return "layer" if self.layer_peak >= self.head_peak else "head"


class Drafting(NamedTuple):
    """The limits of speculation.

    Attributes:
        max_drafts: For one row. It is 0 if speculation is off.
        max_rows: A step with more has no drafts.
        free_tokens: A step costs as much as its bucket's tokens plus these, for reading weights.
    """

    max_drafts: int
    max_rows: int
    free_tokens: int

    @property
    def width(self) -> int:
        return self.max_drafts + 1

    def sampled(self, requests: int) -> int:
        """Returns the most positions that a step samples."""
        return max(requests, min(requests * self.width, 2 * self.max_rows))


class AttentionKernels(NamedTuple):
    """The back ends of a layer group's attention, by name. `ragged` serves all prompts."""

    decode: str
    ragged: str


class Kernels(NamedTuple):
    """The back end of each layer group's attention, and of what else the model has, by name.

    `matmul` has one for each shape of packed weight, other than the experts'. `floats` is "llvm" if
    that back end multiplies by the other weights, and then it takes norms and other sums too.
    """

    attention: tuple[AttentionKernels, ...]
    recurrence: str | None
    experts: str | None
    matmul: Mapping[MatmulSpec, str]
    floats: str | None = None

    @property
    def attention_names(self) -> set[str]:
        """The back ends that serve any attention."""
        return {name for group in self.attention for name in group}

    @property
    def counters(self) -> int:
        """The length of `State.counters`."""
        return NUM_COUNTERS if "mosaic" in self.attention_names else 0

    @property
    def summary(self) -> dict[str, str]:
        """The back ends of each op that the model has."""
        ops: dict[str, Iterable[str | None]] = {
            "attention": self.attention_names,
            "recurrence": {self.recurrence},
            "experts": {self.experts},
            "matmul": {*self.matmul.values(), self.floats},
        }
        summary = {op: " and ".join(sorted(filter(None, names))) for op, names in ops.items()}
        return {op: names for op, names in summary.items() if names}

    @property
    def widen_weights(self) -> bool:
        """Whether every product can take a weight in 16 bits and compute in float32."""
        return self.floats == "llvm" and self.experts in ("llvm", None)


@dataclasses.dataclass(frozen=True)
class WorkloadBounds:
    """Bounds on all that an engine will run.

    Attributes:
        longest_output: None if a request has no limit.
        prompt_tokens: The sum over the prompts.
        needs_token_tables: Whether a request has a penalty, a bias, a minimum or a constraint.
    """

    longest_prompt: int
    longest_output: int | None
    samples: int
    prompt_tokens: int = 0
    needs_token_tables: bool = True

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(
            longest_prompt=len(request.prompt_ids),
            longest_output=1 if request.only_scores else request.params.max_new_tokens,
            samples=request.params.n,
            prompt_tokens=len(request.prompt_ids),
            needs_token_tables=request.needs_token_tables,
        )

    @property
    def longest(self) -> int | None:
        """The tokens that a request may come to, if all requests set a limit."""
        if self.longest_output is None:
            return None
        return self.longest_prompt + self.longest_output

    def __add__(self, other: "WorkloadBounds") -> "WorkloadBounds":
        longest_output = None
        if self.longest_output is not None and other.longest_output is not None:
            longest_output = max(self.longest_output, other.longest_output)
        return WorkloadBounds(
            longest_prompt=max(self.longest_prompt, other.longest_prompt),
            longest_output=longest_output,
            samples=self.samples + other.samples,
            prompt_tokens=self.prompt_tokens + other.prompt_tokens,
            needs_token_tables=self.needs_token_tables or other.needs_token_tables,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """An engine's plan: its `config` with every field filled in, and what follows from it.

    Attributes:
        kernels: The back ends, by name.
        expert_packings: Each way in which some layer has its experts.
        float_weights: Each kind of weight that is neither packed nor an expert's.
        adapter_rooms: The linear maps that take named adapters.
        has_token_tables: Whether each slot has tables for penalties, a bias and a constraint.
        budget: The bytes that the pool and the `overhead` have to fit in.
        autotuning: What compiling a step may take beside the budget.
        largest_program: The bytes beside the pool and the slots that a program can really get.
        budget_binds: Whether a larger budget would give a larger pool.
        length_limit: What sets `max_model_len`, and how to raise it.
        reasons: Each choice, and why it was made.
    """

    config: EngineConfig
    dtype: str
    max_len: int
    max_tokens: int
    max_requests: int
    buckets: Buckets
    drafting: Drafting
    layout: KVLayout
    blocks: int
    kernels: Kernels
    expert_packings: tuple[ExpertPacking, ...]
    float_weights: tuple[FloatSpec, ...]
    adapter_rooms: tuple[Room, ...]
    swap: SwapPlan | None
    images: ImageRoom | None
    has_token_tables: bool
    budget: int
    overhead: Overhead
    autotuning: int
    largest_program: int
    budget_binds: bool
    length_limit: str
    reasons: tuple[str, ...]

    @property
    def has_fp8_pool(self) -> bool:
        return self.config.kv_dtype == FP8

    @property
    def cached_state_slots(self) -> range:
        """The slots of the recurrent states that are kept for prefixes, behind the samples'."""
        return range(self.max_requests, self.max_requests + (self.config.max_cached_states or 0))

    @property
    def pool_bytes(self) -> int:
        return self.blocks * self.layout.block_bytes

    def has_programs_of(self, other: "Plan") -> bool:
        """Says whether both plans lead to the same programs: only their spare memory differs."""
        spare = "budget", "largest_program", "budget_binds", "length_limit", "reasons"
        return dataclasses.replace(other, **{name: getattr(self, name) for name in spare}) == self

    def capacity(self, tokens: int) -> int:
        """Returns how many requests of this length the pool holds at once."""
        return self.blocks // self.layout.blocks_for(tokens) if tokens <= self.max_len else 0
