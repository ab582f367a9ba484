"""Chooses the batch limits and the pool, so that together they fill a budget."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from cbjax.config import EngineConfig
from cbjax.planning.footprint import Footprint
from cbjax.planning.plan import Limits, Overhead, WorkloadBounds
from cbjax.utils.allocator import FreeMemory, memory_fraction
from cbjax.utils.units import format_bytes

FEWEST_TOKENS, FEWEST_REQUESTS = 8, 1
FITTED_BITS, WANTED_BITS = 6, 2  # Rounding loses up to 3% of what fits, and adds up to half.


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
        """It lies within one block, so that the pool fits however the rest is split."""
        total, largest = self.free
        fits_elsewhere = total - largest >= 2 * self.autotuning  # The rest may be in pieces.
        room = largest if fits_elsewhere else largest - self.autotuning
        return max(min(int(total * self.share), room), 0)

    @property
    def longest(self) -> int:
        """The tokens that a request may come to."""
        limit = self.footprint.max_len
        return min(self.workload.longest or limit, limit) if self.workload else limit

    @property
    def pool_cap(self) -> int | None:
        return None if self.workload and self.workload.longest else self.modest_pool

    def divide(self, start: Limits) -> Division:
        """Unset limits shrink from `start` until the pool has its part."""
        overhead = self.footprint.overhead
        block_bytes, needed = self.footprint.layout.block_bytes, self._needed_blocks()
        floor = self._floor(start)
        least = overhead(floor).total
        if least + needed * block_bytes > self.size:
            raise NoRoomError(self._shortfall(needed * block_bytes, overhead(floor)))
        if (hinted := self._hinted_blocks()) * block_bytes <= self.size - least:
            needed = max(needed, hinted)

        def allowed(limits: Limits) -> int:
            """A pool that these requests would not fill is no reason for fewer of them."""
            wanted = round_up(self._wanted_blocks(limits), FITTED_BITS)
            share = round_up(-(-pool_share(self.size, least) // block_bytes), FITTED_BITS)
            # Kept states are a cache, as the pool is, and take from its share.
            share -= self.footprint.cached_state_bytes(limits) // block_bytes
            kept = max(min(share, wanted), needed)
            return self.size - kept * block_bytes

        limits = fit_limits(overhead, start, floor, allowed)
        fitting = (self.size - overhead(limits).total) // block_bytes
        wanted = self._wanted_blocks(limits)
        blocks = min(wanted, max(round_down(fitting, FITTED_BITS), needed))
        return Division(limits, overhead(limits), blocks, wanted)

    def _floor(self, start: Limits) -> Limits:
        """The requests that the user asked for need a token each."""
        user = self.user
        requests = user.max_batch_requests or FEWEST_REQUESTS
        if user.max_batch_tokens or user.token_buckets:
            return Limits(start.tokens, requests)
        return Limits(min(max(FEWEST_TOKENS, requests), start.tokens), requests)

    def _needed_blocks(self) -> int:
        user, layout = self.user, self.footprint.layout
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
        """For the longest request that is known to come, which is worth a smaller batch."""
        if not self.workload or self.user.kv_cache_bytes:
            return 0
        length = self.workload.longest or self.workload.longest_prompt + 1
        return self.footprint.layout.blocks_for(min(length, self.longest))

    def _wanted_blocks(self, limits: Limits) -> int:
        layout = self.footprint.layout
        if self.user.kv_cache_bytes:
            return self._needed_blocks()
        one = layout.blocks_for(self.longest)
        # One request at a time also has a whole chunk beside its window.
        chunk = layout.blocks_for(self.longest, limits.tokens) - one
        blocks = round_up(limits.requests * one + chunk, WANTED_BITS)
        if self.pool_cap:
            blocks = min(blocks, max(self.pool_cap // layout.block_bytes, one + chunk))
        return max(blocks, self._needed_blocks())

    def _shortfall(self, pool: int, least: Overhead) -> str:
        sizes = (
            "kv_cache_bytes",
            "max_model_len",
            "max_batch_tokens",
            "token_buckets",
            "max_cached_states",
        )
        given = [name for name in (*sizes, "max_batch_requests") if getattr(self.user, name)]
        total, largest = self.free
        is_share = self.size == int(total * self.share)
        ways = [f"lower {' or '.join(given)}"] * bool(given and total > 0)
        ways += ["raise max_memory_percent"] * (total > 0 and is_share)
        setting, _ = memory_fraction()
        ways += [f"raise JAX's share of the card with {setting}"] * self.footprint.on_gpu
        ways += ["use bfloat16"] * (self.footprint.dtype == "float32")
        advice = ", or ".join([*ways, "use a smaller model"])
        if total <= 0:
            return f"the weights need {format_bytes(-total)} more than is free; {advice}"
        part = "the largest block" if self.size == largest else "what autotuning leaves"
        part = str(self.share) if is_share else part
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
        limits = min((x for x in (fewer_tokens, fewer_requests) if x != limits), key=cost)
    return limits


def pool_share(budget: int, least_overhead: int) -> int:
    """Three quarters of the budget; or if no limits leave that, of the most that any leave."""
    most = budget - least_overhead
    return -(-3 * (budget if 4 * most >= 3 * budget else most) // 4)


def round_down(blocks: int, bits: int) -> int:
    """The pool's size is a shape. With few significant bits, runs share compiled programs."""
    return blocks - blocks % _unit(blocks, bits)


def round_up(blocks: int, bits: int) -> int:
    return blocks + -blocks % _unit(blocks, bits)


def _unit(count: int, bits: int) -> int:
    return 1 << max(count.bit_length() - bits, 0)
