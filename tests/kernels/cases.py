"""Attention problems laid out in a hostile pool, and their answers from the dense reference."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from cbjax_kernels import AttentionSpec, PagedKV, Rows, dense_attention, plan_mixed

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}


@dataclasses.dataclass(frozen=True)
class Case:
    """`lengths` holds (new tokens, whole length) per sequence; `poisoned` ones are all NaN."""

    name: str
    kind: str
    lengths: tuple
    kv_heads: int = 1
    group: int = 4
    head_dim: int = 128
    scale: float | None = None
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    page_size: int = 64
    lanes: int | None = None
    tiles: int | None = None
    dtype: str = "bfloat16"
    poisoned: tuple = ()

    def __str__(self):
        return f"{self.kind}-{self.name}"

    @property
    def spec(self):
        scale = self.scale or self.head_dim**-0.5
        shape = self.kv_heads, self.group, self.head_dim
        return AttentionSpec(*shape, scale, self.window, self.soft_cap)

    def attention(self, backend):
        """A function of `Problem.arguments`."""

        def run(rows, q, *kv):
            if self.kind == "decode":
                return backend.plan_decode(self.spec, rows)(q, *kv)
            if self.kind == "mixed":
                return plan_mixed(backend, self.spec, rows, len(q))(q, *kv)
            return getattr(backend, f"plan_{self.kind}")(self.spec, rows, len(q))(q, *kv)

        return jax.jit(run)


class Problem:
    """Random inputs for a case. Whatever no sequence may see is NaN."""

    def __init__(self, case):
        self.case = case
        self.rng = np.random.default_rng(0)
        q_lens, kv_lens = np.array(case.lengths, np.int32).T
        count = len(q_lens)
        starts = np.arange(count) if case.kind == "decode" else np.cumsum(q_lens) - q_lens
        tokens = count if case.kind == "decode" else math.ceil(q_lens.sum() / 8) * 8
        slots = self.rng.permutation(count + 1)[:count]
        self.rows = Rows(*(np.int32(x) for x in (slots, starts, q_lens, kv_lens)))
        self.sequences = [self.draw(i, *lengths) for i, lengths in enumerate(case.lengths)]
        q, k, v = (self.flatten(part, tokens) for part in range(3))
        kv = (k, v) if case.kind == "prefill" else (self.paged(),)
        # From no match for a single key to a match for hundreds.
        sinks = np.linspace(-3, 9, case.kv_heads * case.group).reshape(q.shape[1:3])
        self.sinks = sinks.astype(q.dtype) if case.sinks else None
        self.arguments = self.rows, q, *kv, self.sinks

    def draw(self, index, new, length):
        case = self.case
        spread = np.nan if index in case.poisoned else 1
        q = 2 * self.rng.standard_normal((new, case.kv_heads, case.group, case.head_dim))
        k, v = self.rng.standard_normal((2, length, case.kv_heads, case.head_dim))
        return [(x * spread).astype(jnp.dtype(case.dtype)) for x in (q, k, v)]

    def flatten(self, part, tokens):
        example = self.sequences[0][part]
        flat = np.full((tokens, *example.shape[1:]), np.nan, example.dtype)
        for start, new, sequence in zip(*self.rows[1:3], self.sequences, strict=True):
            flat[start : start + new] = sequence[part][len(sequence[part]) - new :]
        return flat

    def paged(self):
        """The second of two layers, in shuffled blocks. Block 0 fills the unused table entries."""
        case, size = self.case, self.case.page_size
        lanes = case.lanes or case.head_dim
        layer_tiles = case.kv_heads * 2 * case.head_dim // lanes
        tiles = case.tiles or 2 * layer_tiles
        columns = 2 * layer_tiles // tiles
        firsts = [max(n - new + 1 - (case.window or n), 0) // size for new, n in case.lengths]
        pages = [
            range(a, math.ceil(n / size)) for a, (_, n) in zip(firsts, case.lengths, strict=True)
        ]
        table = np.zeros((len(pages) + 1, max(map(len, pages)), columns), np.int32)
        blocks = sum(map(len, pages)) * columns + 1
        pool = np.full((blocks, tiles, size, lanes), np.nan, jnp.dtype(case.dtype))
        free = iter(self.rng.permutation(np.arange(1, blocks)).reshape(-1, columns))
        for slot, held, (_, k, v) in zip(self.rows.slots, pages, self.sequences, strict=True):
            by_tile = np.stack([k, v], axis=2).reshape(len(k), layer_tiles, lanes)
            for page in held:
                entry = table[slot, page % table.shape[1]] = next(free)
                content = by_tile[page * size : (page + 1) * size]
                for i in range(layer_tiles):
                    column, tile = divmod(layer_tiles + i, tiles)
                    pool[entry[column], tile, : len(content)] = content[:, i]
        return PagedKV(pool, table, np.int32(layer_tiles))

    def check(self, out):
        """Every head of every healthy token is near the reference's."""
        out = np.asarray(out, np.float32)
        for i, (start, (q, k, v)) in enumerate(
            zip(self.rows.q_starts, self.sequences, strict=True)
        ):
            if len(q) and i not in self.case.poisoned:
                expected = np.asarray(reference(self.case.spec, np.float32(q), k, v, self.sinks))
                error = np.linalg.norm(out[start : start + len(q)] - expected, axis=-1)
                worst = (error / np.linalg.norm(expected, axis=-1)).max()
                assert worst < TOLERANCE[self.case.dtype], f"sequence {i} is off by {worst}"


reference = jax.jit(dense_attention, static_argnums=0)


def decodes(*lengths):
    return tuple((min(n, 1), n) for n in lengths)


def prompts(*lengths):
    return tuple((n, n) for n in lengths)


CASES = [
    Case("skewed", "decode", decodes(37, 0, 1, 900, 64, 130), kv_heads=2),
    Case("sinks", "decode", decodes(2, 700), 2, 8, 64, window=400, sinks=True),
    Case("group-7-dim-64-window", "decode", decodes(500, 37), 1, 7, 64, window=300, page_size=16),
    Case("group-12-dim-256-cap", "decode", decodes(70, 260), 1, 12, 256, scale=0.1, soft_cap=5.0),
    Case("short-window", "decode", decodes(300, 5, 70), group=1, window=10, page_size=128),
    Case("split-head", "decode", decodes(270, 9), lanes=64, tiles=1, page_size=48, dtype="float16"),
    Case("nan-neighbour", "decode", decodes(300, 280, 9), poisoned=(0,)),
    Case("unaligned", "prefill", prompts(5, 0, 270, 1, 30), kv_heads=2, group=2),
    Case("group-3-dim-64-window", "prefill", prompts(3, 300), 1, 3, 64, window=150),
    Case("group-16-dim-256-cap", "prefill", prompts(11, 13), 1, 16, 256, scale=0.1, soft_cap=5.0),
    Case("sinks", "prefill", prompts(3, 40), 2, 6, 64, sinks=True),
    Case("nan-neighbours", "prefill", prompts(5, 20, 9), poisoned=(0, 2), dtype="float16"),
    Case("chunks", "ragged", ((1, 300), (42, 450), (0, 0), (4, 5)), kv_heads=2),
    Case(
        "group-7-dim-64-window", "ragged", ((1, 9), (30, 520)), 1, 7, 64, window=300, page_size=32
    ),
    Case("dim-256-cap", "ragged", ((70, 200), (3, 3)), 1, 2, 256, soft_cap=2.0, page_size=256),
    Case("short-window", "ragged", ((20, 300), (2, 70)), group=8, window=10, page_size=128),
    Case("split-head", "ragged", ((40, 150),), head_dim=192, lanes=64, tiles=4, page_size=48),
    Case("nan-neighbour", "mixed", ((1, 300), (9, 9), (1, 1), (20, 70), (0, 0)), poisoned=(1,)),
    Case("sinks", "mixed", ((1, 30), (20, 150)), 1, 8, 64, window=128, sinks=True),
]

# Too large to interpret: these fill a card.
LLAMA = {"kv_heads": 8, "group": 4}
LARGE_CASES = [
    Case("long-among-short", "decode", decodes(32768, *[512] * 15), **LLAMA),
    Case("many", "decode", decodes(*[100, 384, 1000] * 32), **LLAMA),
    Case("long", "prefill", prompts(2048, 77, 1971), **LLAMA),
    Case("group-7", "prefill", prompts(2048, 1001), kv_heads=4, group=7),
    Case("long", "mixed", (*decodes(*[700] * 30), (1500, 5596), (487, 487)), **LLAMA),
]
