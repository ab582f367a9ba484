"""The cases that every back end of each op has to pass, by name."""

import dataclasses

from cbjax_kernels import AttentionSpec, ExpertSpec, MatmulSpec, Packing, RecurrenceSpec
from cbjax_kernels.attention.selfcheck import AttentionCase
from cbjax_kernels.comparison import TOLERANCE
from cbjax_kernels.experts.selfcheck import ExpertCase
from cbjax_kernels.matmuls.selfcheck import MatmulCase
from cbjax_kernels.packed import MXFP4
from cbjax_kernels.recurrence.selfcheck import RecurrenceCase


def check(case, backend):
    assert case.error(backend) < TOLERANCE[case.dtype]


def in_float32(case):
    return dataclasses.replace(case, dtype="float32")


def attention(kind, lengths, kv_heads=1, group=4, head_dim=128, dtype="bfloat16", **options):
    shape = {name: options.pop(name, None) for name in ("window", "soft_cap", "latent")}
    spec = AttentionSpec(kv_heads, group, head_dim, options.pop("scale", head_dim**-0.5), **shape)
    return AttentionCase(kind, spec, lengths, dtype, **options)


def decode(lengths, *shape, **options):
    return attention("decode", tuple((min(n, 1), n) for n in lengths), *shape, **options)


def prefill(lengths, *shape, **options):
    return attention("prefill", tuple((n, n) for n in lengths), *shape, **options)


def latent(kind, lengths, heads=16, **options):
    return attention(kind, lengths, 1, heads, 576, latent=512, lanes=64, **options)


def experts(spec, tokens, hidden=128, dtype="bfloat16", **options):
    return ExpertCase(spec, tokens, hidden, dtype, **options)


ATTENTION = {
    "decode-skewed": decode([37, 0, 1, 900, 64, 130], 2),
    "decode-sinks": decode([2, 700], 2, 8, 64, window=400, sinks=True),
    "decode-group-7-dim-64-window": decode([500, 37], 1, 7, 64, window=300, page_size=16),
    "decode-group-12-dim-256-cap": decode([70, 260], 1, 12, 256, scale=0.1, soft_cap=5.0),
    "decode-dim-512": decode([270, 9], 1, 8, 512, lanes=256),
    "decode-short-window": decode([300, 5, 70], group=1, window=10, page_size=128),
    "decode-split-head": decode([270, 9], lanes=64, tiles=1, page_size=48, dtype="float16"),
    "decode-nan-neighbour": decode([300, 280, 9], poisoned=(0,)),
    "decode-width-4": attention("decode", ((4, 386), (0, 0), (2, 2), (1, 70)), 2, 3, width=4),
    # The row's first split is out of its last token's window, and its last ahead of its first.
    "decode-width-3-window-sinks": attention(
        "decode", ((3, 321), (2, 9)), 1, 2, 64, width=3, window=256, sinks=True
    ),
    # Each token's result starts at another row of the kernel's buffer.
    "decode-width-8-group-1": attention("decode", ((8, 300), (5, 9)), 1, 1, 64, width=8),
    "decode-width-2-fp8-cap-sinks": attention(
        "decode", ((2, 300), (1, 9)), width=2, soft_cap=5.0, sinks=True, fp8=True
    ),
    # Both the kernel's ring of buffers and the window's ring of pages go round many times.
    "decode-dim-192-long-rings": decode([9000, 1500], 4, 2, 192, window=1100, page_size=16),
    "prefill-unaligned": prefill([5, 0, 270, 1, 30], 2, 2),
    "prefill-group-3-dim-64-window": prefill([3, 300], 1, 3, 64, window=150),
    "prefill-group-16-dim-256-cap": prefill([11, 13], 1, 16, 256, scale=0.1, soft_cap=5.0),
    "prefill-dim-512": prefill([3, 70], 1, 2, 512),
    "prefill-sinks": prefill([3, 40], 2, 6, 64, sinks=True),
    "prefill-nan-neighbours": prefill([5, 20, 9], poisoned=(0, 2), dtype="float16"),
    "ragged-chunks": attention("ragged", ((1, 300), (42, 450), (0, 0), (4, 5)), 2),
    "ragged-group-7-dim-64-window": attention(
        "ragged", ((1, 9), (30, 520)), 1, 7, 64, window=300, page_size=16
    ),
    "ragged-dim-256-cap": attention(
        "ragged", ((70, 200), (3, 3)), 1, 2, 256, soft_cap=2.0, page_size=256
    ),
    "ragged-dim-512": attention("ragged", ((11, 140),), 1, 8, 512, lanes=256, tiles=2),
    "ragged-short-window": attention(
        "ragged", ((20, 300), (2, 70)), group=8, window=10, page_size=128
    ),
    "ragged-split-head": attention(
        "ragged", ((40, 150),), head_dim=192, lanes=64, tiles=4, page_size=48
    ),
    "ragged-long-rings": attention("ragged", ((9, 9000),), 1, 8, 64, window=1100, page_size=16),
    "mixed-nan-neighbour": attention(
        "mixed", ((1, 300), (9, 9), (1, 1), (20, 70), (0, 0)), poisoned=(1,)
    ),
    "mixed-sinks": attention("mixed", ((1, 30), (20, 150)), 1, 8, 64, window=128, sinks=True),
    "mixed-fp8": attention("mixed", ((1, 330), (9, 9), (1, 1), (20, 400)), poisoned=(1,), fp8=True),
    "mixed-fp8-dim-64-window": attention(
        "mixed", ((1, 200), (9, 150)), 1, 8, 64, "float16", window=100, page_size=16, fp8=True
    ),
    "mixed-fp8-dim-256": attention("mixed", ((1, 70), (11, 70)), 1, 2, 256, fp8=True),
    "mixed-fp8-dim-512": attention("mixed", ((1, 70), (5, 70)), 1, 4, 512, fp8=True),
    "mixed-fp8-long-rings": attention("mixed", ((1, 2000), (3, 2000)), 4, 2, 64, fp8=True),
    # A back end that can is given the new tokens to rotate and store, in long rows and short ones.
    "storing-decode": decode([37, 0, 1, 900, 64, 129, 9], 2, stores=True, poisoned=(6,)),
    "storing-decode-dim-64-window": decode(
        [500, 33], 1, 7, 64, window=300, page_size=16, sinks=True, stores=True
    ),
    "storing-decode-split-head": decode(
        [270, 9], 1, 12, 256, "float16", lanes=128, tiles=1, page_size=48, stores=True
    ),
    "storing-decode-fp8": decode([270, 9], fp8=True, stores=True),
    "storing-mixed": attention(
        "mixed", ((1, 300), (9, 9), (1, 1), (20, 70), (0, 0)), 2, poisoned=(1,), stores=True
    ),
    "storing-mixed-dim-256-window": attention(
        "mixed", ((1, 200), (9, 150)), 1, 2, 256, window=100, page_size=16, lanes=64, stores=True
    ),
    # Each thread block runs several tasks, of unlike lengths.
    "many-tasks": attention("mixed", (*[(1, 70), (1, 5)] * 5, (70, 200), (3, 3), (40, 40)), 3),
    "latent-decode": latent(
        "decode", ((1, 37), (0, 0), (1, 9), (1, 1100), (1, 64)), poisoned=(2,), stores=True
    ),
    "latent-decode-20-heads": latent("decode", ((1, 400), (1, 1)), 20, page_size=16, tiles=3),
    # More heads, or more drafts, than one warpgroup holds.
    "latent-decode-64-heads": latent("decode", ((1, 270), (1, 5)), 64, dtype="float16"),
    "latent-decode-width-3": latent("decode", ((3, 321), (1, 9)), width=3, sinks=True),
    "latent-prefill": latent("prefill", ((5, 5), (70, 70)), 4, poisoned=(0,)),
    "latent-mixed": latent(
        "mixed", ((1, 300), (9, 9), (1, 1), (11, 140)), 8, poisoned=(1,), stores=True
    ),
    "latent-mixed-fp8": latent("mixed", ((1, 400), (3, 70)), fp8=True, stores=True),
}
EXPERTS = {
    "decode": experts(ExpertSpec(12, 2, 64), 8, 384),
    "all-to-the-same": experts(ExpertSpec(8, 2, 64, "relu"), 56, skew=9, dtype="float16"),
    "prompts": experts(ExpertSpec(3, 2, 128, "gelu"), 200, 256, skew=1),
    "gpt-oss": experts(ExpertSpec(4, 3, 64, "silu", 1.702, 2.0, 1), 24, 192, bias=True),
    "some-held-elsewhere": experts(ExpertSpec(6, 2, 64), 40, held=2),
}
BLOCKS = Packing("fp8", 128)
EXPERTS |= {
    "fp8": experts(ExpertSpec(4, 2, 192), 8, 256, idle=1, packing=(BLOCKS, Packing("fp8", 192))),
    "fp8-prompts": experts(ExpertSpec(2, 2, 128), 100, packing=(None, BLOCKS), dtype="float16"),
    "mxfp4": dataclasses.replace(EXPERTS["gpt-oss"], tokens=8, idle=1, packing=(MXFP4, MXFP4)),
    "mxfp4-prompts": experts(ExpertSpec(2, 2, 64), 100, 256, packing=(MXFP4, MXFP4)),
    "long-ring": experts(ExpertSpec(2, 1, 64), 8, 1536),
    "fp8-long-ring": experts(ExpertSpec(2, 1, 128), 8, 3072, packing=(BLOCKS, BLOCKS)),
    "mxfp4-long-ring": experts(ExpertSpec(2, 1, 64), 8, 2880, packing=(MXFP4, MXFP4)),
}
MATMULS = {
    "blocks-in-splits": MatmulCase(MatmulSpec(192, 1024, BLOCKS), 10, "bfloat16"),
    "channels-in-tiles": MatmulCase(MatmulSpec(128, 320, Packing("fp8", 320)), 136, "float16"),
    "mxfp4": MatmulCase(MatmulSpec(64, 512, MXFP4), 24, "bfloat16"),
    "mxfp4-float16": MatmulCase(MatmulSpec(64, 512, MXFP4), 24, "float16"),
    "long-ring": MatmulCase(MatmulSpec(128, 29 * 128, BLOCKS), 8, "bfloat16"),
}
STEPS = (
    ("prefill", ((0, 70), (1, 9), (2, 1))),
    ("mixed", ((1, 1), (2, 2), (0, 67))),
    ("decode", ((2, 1), (3, 1), (0, 1))),
    ("mixed", ((0, 1), (2, 1), (3, 40))),
    ("decode", ((3, 1),)),
)
RECURRENCE = {
    "wide": RecurrenceCase(RecurrenceSpec(2, 2, 128, 128, taps=4), STEPS, "bfloat16"),
    "narrow": RecurrenceCase(RecurrenceSpec(1, 2, 64, 128, taps=2), STEPS, "bfloat16"),
}

# Too large to simulate: these fill a card.
LARGE_ATTENTION = {
    "decode-long-among-short": decode([32768, *[512] * 15], 8),
    "decode-many": decode([100, 384, 1000] * 16, 8),
    "prefill-long": prefill([2048, 77, 1971], 8),
    "prefill-group-7": prefill([2048, 1001], 4, 7),
    "mixed-long": attention("mixed", (*[(1, 700)] * 30, (1500, 5596), (487, 487)), 8),
    "mixed-long-fp8": attention("mixed", ((1, 32768), (1, 700), (1500, 5596)), 8, fp8=True),
    "latent-long": latent("mixed", ((1, 32768), *[(1, 700)] * 30, (500, 2596))),
}
LARGE_EXPERTS = {
    "qwen3-decode": experts(ExpertSpec(128, 8, 768), 64, 2048),
    "qwen3-prompts": experts(ExpertSpec(32, 8, 768), 1024, 2048, skew=0.05),
    "gpt-oss-20b": experts(ExpertSpec(8, 4, 2880, "silu", 1.702, 7.0, 1), 256, 2880, bias=True),
}
LARGE_EXPERTS["gpt-oss-20b-mxfp4"] = dataclasses.replace(
    LARGE_EXPERTS["gpt-oss-20b"], packing=(MXFP4, MXFP4)
)
LARGE_MATMULS = {
    "llama-down": MatmulCase(MatmulSpec(4096, 14336, BLOCKS), 16, "bfloat16"),
    "llama-gate-up": MatmulCase(MatmulSpec(28672, 4096, Packing("fp8", 4096)), 512, "bfloat16"),
}
