"""Chooses the batch limits and the pool, so that together they fill a budget."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from cbjax.config import EngineConfig
from cbjax.planning.footprint import Footprint
from cbjax.planning.plan import Limits, Overhead, WorkloadBounds
from cbjax.utils.allocator import FreeMemory, memory_fraction
from cbjax.utils.units import format_bytes

FEWEST_TOKENS = 8
FEWEST_REQUESTS = 1
# The significant bits that a count of blocks is rounded to.
FITTED_BITS = 6  # Rounding down loses up to 3% of what fits.
WANTED_BITS = 2  # Rounding up adds up to half.


class NoRoomError(ValueError):
    """The device has too little free memory for the engine as configured."""


class Division(NamedTuple):
    """A budget, divided between the batch and the pool.

    `wanted` is the blocks that the pool would have, were there no budget.
    """

    limits: Limits
    overhead: Overhead
    blocks: int
    wanted: int


@dataclasses.dataclass(frozen=True)
class Budget:
    """The memory that an engine may take, and the work that its pool is sized for.

    Attributes:
        free: The device's memory beside the weights, of which `share` may be used.
        autotuning: Bytes that have to stay spare, since a step may compile while another runs.
        modest_pool: For outputs of unknown length, the bytes past which the pool grows only to
            hold one request.
    """

    user: EngineConfig
    footprint: Footprint
    free: FreeMemory
    share: float
    autotuning: int
    workload: WorkloadBounds | None
    modest_pool: int | None

    @property
    def size(self) -> int:
        """The budget in bytes. It lies within one free block, so that any pool fits."""
        total, largest = self.free
        fits_elsewhere = total - largest >= 2 * self.autotuning  # The rest may be in pieces.
        room = largest if fits_elsewhere else largest - self.autotuning
        allowed = int(total * self.share)
        return max(min(allowed, room), 0)

    @property
    def longest(self) -> int:
        """The most tokens that a request may reach."""
        limit = self.footprint.max_len
        if self.workload and self.workload.longest:
            return min(self.workload.longest, limit)
        return limit

    @property
    def pool_cap(self) -> int | None:
        """The limit on the pool's bytes, which applies only if lengths are unknown."""
        if self.workload and self.workload.longest:
            return None
        return self.modest_pool

    def divide(self, start: Limits) -> Division:
        """Divides the budget. Unset limits shrink from `start` until the pool has its share."""
        overhead = self.footprint.overhead
        block_bytes = self.footprint.layout.block_bytes
        needed = self._needed_blocks()
        floor = self._floor(start)
        least = overhead(floor).total
        if least + needed * block_bytes > self.size:
            raise NoRoomError(self._shortfall(needed * block_bytes, overhead(floor)))
        hinted = self._hinted_blocks()
        if hinted * block_bytes <= self.size - least:
            needed = max(needed, hinted)

        def allowed(limits: Limits) -> int:
            """Returns the overhead that leaves the pool its share, or all that it could fill."""
            wanted = round_up(self._wanted_blocks(limits), FITTED_BITS)
            share = round_up(math.ceil(pool_share(self.size, least) / block_bytes), FITTED_BITS)
            # Cached states are a cache, as the pool is, and take from its share.
            share -= self.footprint.cached_state_bytes(limits) // block_bytes
            kept = max(min(share, wanted), needed)
            return self.size - kept * block_bytes

        limits = fit_limits(overhead, start, floor, allowed)
        fitting = (self.size - overhead(limits).total) // block_bytes
        wanted = self._wanted_blocks(limits)
        blocks = min(wanted, max(round_down(fitting, FITTED_BITS), needed))
        return Division(limits, overhead(limits), blocks, wanted)

    def _floor(self, start: Limits) -> Limits:
        """Returns the lowest limits allowed. Each request that the user asked for needs a token."""
        user = self.user
        requests = user.max_batch_requests or FEWEST_REQUESTS
        if user.max_batch_tokens or user.token_buckets:
            return Limits(start.tokens, requests)
        return Limits(min(max(FEWEST_TOKENS, requests), start.tokens), requests)

    def _needed_blocks(self) -> int:
        """Returns the fewest blocks that the user's settings allow."""
        user = self.user
        layout = self.footprint.layout
        length = user.max_model_len or 2
        needed = layout.blocks_for(length)
        if user.kv_cache_bytes is None:
            return needed
        if user.kv_cache_bytes < needed * layout.block_bytes:
            raise ValueError(
                f"kv_cache_bytes is {user.kv_cache_bytes}, but a request of {length} tokens needs "
                f"{needed * layout.block_bytes}; raise it, or lower max_model_len or page_size"
            )
        return user.kv_cache_bytes // layout.block_bytes

    def _hinted_blocks(self) -> int:
        """Returns the blocks for the longest expected request, which is worth a smaller batch."""
        if not self.workload or self.user.kv_cache_bytes:
            return 0
        length = self.workload.longest or self.workload.longest_prompt + 1
        return self.footprint.layout.blocks_for(min(length, self.longest))

    def _wanted_blocks(self, limits: Limits) -> int:
        """Returns the blocks that a full batch of the longest requests would take."""
        layout = self.footprint.layout
        if self.user.kv_cache_bytes:
            return self._needed_blocks()
        per_request = layout.blocks_for(self.longest)
        # One request at a time also has a whole chunk beside its window.
        chunk = layout.blocks_for(self.longest, limits.tokens) - per_request
        blocks = round_up(limits.requests * per_request + chunk, WANTED_BITS)
        if self.pool_cap:
            cap = max(self.pool_cap // layout.block_bytes, per_request + chunk)
            blocks = min(blocks, cap)
        return max(blocks, self._needed_blocks())

    def _shortfall(self, pool: int, least: Overhead) -> str:
        """Returns the message for a budget that is too small, with the ways to make room."""
        sizes = (
            "kv_cache_bytes",
            "max_model_len",
            "max_batch_tokens",
            "token_buckets",
            "max_cached_states",
            "max_batch_requests",
        )
        given = [name for name in sizes if getattr(self.user, name)]
        total, largest = self.free
        weights_fit = total > 0
        is_bound_by_share = self.size == int(total * self.share)

        remedies = []
        if weights_fit and least.adapters:
            remedies.append(
                f"shrink the adapters' {format_bytes(least.adapters)} of the slots "
                "with adapter_targets, max_adapters or max_adapter_rank"
            )
        if weights_fit and given:
            remedies.append(f"lower {' or '.join(given)}")
        if weights_fit and is_bound_by_share:
            remedies.append("raise max_memory_percent")
        setting, _ = memory_fraction()
        if self.footprint.on_gpu:
            remedies.append(f"raise JAX's share of the card with {setting}")
        if self.footprint.dtype == "float32":
            remedies.append("use bfloat16")
        remedies.append("use a smaller model")
        advice = ", or ".join(remedies)

        if not weights_fit:
            return f"the weights need {format_bytes(-total)} more than is free; {advice}"
        if is_bound_by_share:
            part = str(self.share)
        elif self.size == largest:
            part = "the largest block"
        else:
            part = "what autotuning leaves"
        return (
            f"the KV pool needs {format_bytes(pool)}, the slots {format_bytes(least.slots)} and "
            f"the {least.binding_peak} peak {format_bytes(least.peak)}, but the "
            f"budget is {format_bytes(self.size)}, {part} "
            f"of the {format_bytes(total)} that the weights leave free; {advice}"
        )


def fit_limits(
    overhead: Callable[[Limits], Overhead],
    start: Limits,
    floor: Limits,
    allowed: Callable[[Limits], int],
) -> Limits:
    """Halves the limit that saves more, until the overhead is `allowed` or both are at `floor`."""

    def cost(limits: Limits) -> tuple[int, int]:
        costs = overhead(limits)
        return costs.total, costs.layer_peak + costs.head_peak

    limits = start
    while overhead(limits).total > allowed(limits) and limits != floor:
        fewer_tokens = limits._replace(tokens=max(limits.tokens // 2, floor.tokens))
        fewer_requests = limits._replace(requests=max(limits.requests // 2, floor.requests))
        candidates = [smaller for smaller in (fewer_tokens, fewer_requests) if smaller != limits]
        limits = min(candidates, key=cost)
    return limits


def pool_share(budget: int, least_overhead: int) -> int:
    """Returns three quarters of the budget, or if that cannot be left, of the most that can."""
    most = budget - least_overhead
    leaves_three_quarters = 4 * most >= 3 * budget
    whole = budget if leaves_three_quarters else most
    return math.ceil(3 * whole / 4)


def round_down(blocks: int, bits: int) -> int:
    """Rounds down to `bits` significant bits, so that similar pools share compiled programs."""
    return blocks - blocks % _unit(blocks, bits)


def round_up(blocks: int, bits: int) -> int:
    """Rounds up to `bits` significant bits."""
    padding = -blocks % _unit(blocks, bits)
    return blocks + padding


def _unit(count: int, bits: int) -> int:
    return 1 << max(count.bit_length() - bits, 0)
