"""Times attention alone: decoding beside FlashInfer, and prefill beside dense attention."""

import dataclasses
import importlib.util
import math
import statistics
import timeit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbjax.bench import processes
from cbjax.bench.report import table
from cbjax.bench.roofline import Machine
from cbjax.config import FP8, EngineConfig
from cbjax.models.config import DecoderConfig
from cbjax.planning.resolve import resolve
from cbjax.scheduling.kv_layout import KVLayout, KVShape
from cbjax.utils.allocator import FreeMemory
from cbjax.utils.device import default_device
from cbjax.utils.units import GIB
from cbjax_kernels import AttentionBackend, AttentionSpec, PagedKV, Rows, attention_backend
from cbjax_kernels.fp8 import to_fp8

LAYERS = 8  # In one program, so that a dispatch and a plan are shared as they are in a step.
CPU_SHRINKS = 16  # Lengths are divided by it.


class TimedBatch(NamedTuple):
    """One batch on which a kernel is timed.

    `kind` is "decode", "prefill" or "chunk". A chunk is the last eighth of its sequence.
    """

    kind: str
    name: str
    lengths: list[int]

    @property
    def new_tokens(self) -> list[int]:
        return [{"decode": 1, "prefill": n, "chunk": n // 8}[self.kind] for n in self.lengths]

    def work(self, spec: AttentionSpec, itemsize: int) -> int:
        """The bytes that a decode reads, or the operations of a prompt."""
        width = spec.kv_heads * spec.head_dim
        if self.kind == "decode":
            return spec.sides * sum(self.lengths) * width * itemsize
        sizes = zip(self.lengths, self.new_tokens, strict=True)
        pair = spec.kv_heads * spec.group * (spec.head_dim + spec.value_dim)
        return sum(new * (2 * length - new) for length, new in sizes) * pair


def cases(shrink: int) -> list[TimedBatch]:
    def case(kind: str, *parts: tuple[int, int]) -> TimedBatch:
        name = " + ".join(f"{count} x {length // shrink}" for count, length in parts)
        return TimedBatch(
            kind, name, [length // shrink for count, length in parts for _ in range(count)]
        )

    return [
        *(case("decode", part) for part in ((64, 4096), (256, 1024), (8, 16384), (1, 32768))),
        case("decode", (1, 32768), (63, 512)),
        case("prefill", (4, 4096)),
        case("prefill", (1, 16384)),
        case("chunk", (1, 16384)),
    ]


@dataclasses.dataclass
class KernelReport:
    """The timings of the kernels and of their peers.

    A row's `rate` is in bytes a second for a decode, and operations a second otherwise.
    """

    machine: Machine
    spec: AttentionSpec
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def add(self, case: TimedBatch, kernel: str, seconds: float, fp8: bool = False) -> None:
        rate = case.work(self.spec, 1 if fp8 else jnp.dtype(self.machine.dtype).itemsize) / seconds
        limit = self.machine.bandwidth if case.kind == "decode" else self.machine.matmul_rate
        names = {"kind": case.kind, "case": case.name, "kernel": kernel}
        self.rows.append(names | {"seconds": seconds, "rate": rate, "share": rate / limit})

    @property
    def latest(self) -> str:
        return "{kind} {case}, {kernel}: {seconds:.6f} s".format(**self.rows[-1])

    def __str__(self) -> str:
        lines = [["Kind", "Lengths", "Kernel", "us", "Rate", "Of the limit"]]
        order: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for row in self.rows:
            order.setdefault((row["kind"], row["case"]), []).append(row)
        for names, rows in order.items():
            unit = "GB/s" if names[0] == "decode" else "GFLOP/s"
            for row in rows:
                figures = f"{row['seconds'] * 1e6:,.0f}", f"{row['rate'] / 1e9:,.1f} {unit}"
                lines.append([*names, row["kernel"], *figures, f"{row['share']:.0%}"])
        heads = f"{self.spec.kv_heads} x {self.spec.group} heads of {self.spec.head_dim}"
        return f"{heads}, {self.machine}\n\n{table(lines, 3)}"


def run(
    model: DecoderConfig, config: EngineConfig, limits: tuple[float | None, float | None]
) -> Iterator[KernelReport]:
    """Yields the report as it grows. The heads are the first that attend, with no window or cap."""
    spec = dataclasses.replace(next(iter(model.attentions.values())), window=None, soft_cap=None)
    has_peers = spec.latent is None  # Their kernels take no heads as wide as a latent.
    has_flashinfer = has_peers and importlib.util.find_spec("flashinfer") is not None
    with processes.process(apart=has_flashinfer) as call:
        report = KernelReport(machine := call(Machine.measure, config.dtype, *limits), spec)
        on_cpu, fp8 = machine.platform == "cpu", config.kv_dtype == FP8
        name, backend, page_size = call(_choices, model, config)
        dense, chosen = "xla" if on_cpu else "cudnn", cases(CPU_SHRINKS if on_cpu else 1)
        for case in chosen:
            seconds = call(time_attention, spec, case, machine.dtype, page_size, backend, fp8)
            report.add(case, name + " with FP8 KV" * (fp8 and case.kind != "prefill"), seconds, fp8)
            if has_peers and case.kind == "prefill" and (on_cpu or machine.dtype != "float32"):
                report.add(
                    case, f"dense {dense}", call(_time_dense, spec, case, machine.dtype, dense)
                )
            yield report
    if has_flashinfer and not on_cpu:
        with processes.process(apart=True) as call:
            call(processes.build, "cbjax.bench.flashinfer:Decode", spec, machine.dtype, page_size)
            for case in (case for case in chosen if case.kind == "decode"):
                report.add(case, "FlashInfer", call(processes.run, case.lengths))
                yield report


def _choices(model: DecoderConfig, config: EngineConfig) -> tuple[str, AttentionBackend, int]:
    """The back end and page size that an engine would take, however little memory is free."""
    plan = resolve(config, model, default_device(), FreeMemory.unsplit(1024 * GIB))
    name = plan.kernels.attention[0].decode
    return name, attention_backend(name, default_device(), plan.has_fp8_pool), plan.layout.page_size


def time_attention(
    spec: AttentionSpec,
    case: TimedBatch,
    dtype: str,
    page_size: int,
    backend: AttentionBackend,
    fp8: bool = False,
) -> float:
    """The seconds that one layer takes."""
    new = np.array(case.new_tokens)
    columns = np.arange(len(new)), new.cumsum() - new, new, case.lengths
    rows = Rows(*(jnp.pad(jnp.int32(np.array(x)), (0, -len(new) % 8)) for x in columns))
    tokens = math.ceil(new.sum() / 8) * 8
    q = _random(dtype, tokens, spec.kv_heads, spec.group, spec.head_dim)
    if case.kind == "prefill":
        kv: Any = [_random(dtype, tokens, spec.kv_heads, spec.head_dim)] * 2
        return _time(lambda rows: backend.plan_prefill(spec, rows, tokens), rows, q, *kv)
    kv = _shuffled_pool(spec, case.lengths, dtype, page_size)
    kv = kv._replace(pool=to_fp8(kv.pool).view(jnp.uint8)) if fp8 else kv
    if case.kind == "decode":
        return _time(lambda rows: backend.plan_decode(spec, rows), rows, q, kv)
    return _time(lambda rows: backend.plan_ragged(spec, rows, tokens), rows, q, kv)


def _time_dense(spec: AttentionSpec, case: TimedBatch, dtype: str, implementation: Any) -> float:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)

    q, k = (
        _random(dtype, len(case.lengths), case.lengths[0], heads, spec.head_dim)
        for heads in (spec.kv_heads * spec.group, spec.kv_heads)
    )
    return _time(lambda rows: attend, None, q, k, k)


def _shuffled_pool(spec: AttentionSpec, lengths: list[int], dtype: str, page_size: int) -> PagedKV:
    pages = -(-np.array(lengths) // page_size)
    entries = np.zeros((len(pages), pages.max(), 1), np.int32)
    in_use = np.arange(pages.max()) < pages[:, None]
    entries[in_use, 0] = np.random.default_rng(0).permutation(pages.sum())
    shape = KVShape(spec.kv_heads, spec.head_dim, None, spec.latent)
    layout = KVLayout.build([shape], page_size, jnp.dtype(dtype).itemsize)
    pool = _random(dtype, int(pages.sum()), layout.tiles, page_size, layout.lanes)
    return PagedKV(pool, jnp.asarray(entries), jnp.int32(0))


def _random(dtype: str, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, dtype)


def _time(plan: Callable[[Any], Callable[..., jax.Array]], *arguments: Any) -> float:
    """The median seconds for one layer. Each layer's queries are the results of the last."""

    @jax.jit
    def layers(rows: Rows, q: jax.Array, *kv: Any) -> jax.Array:
        attend = plan(rows)
        for _ in range(LAYERS):
            q = attend(q, *kv)
        return q

    # On a GPU, dispatches hide behind the calls before them.
    calls = 1 if default_device().platform == "cpu" else 10

    def run() -> None:
        jax.block_until_ready([layers(*arguments) for _ in range(calls)])

    return statistics.median(timeit.repeat(run, repeat=4, number=1)[1:]) / calls / LAYERS
