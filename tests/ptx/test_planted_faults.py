"""Faults that are planted in real kernels' PTX, each of which the simulator has to catch."""

import re

import jax
import pytest

from cbjax_kernels.attention.mosaic import MosaicAttention
from cbjax_kernels.experts.mosaic import MosaicExperts
from tests.kernels import cases
from tests.kernels.cards import simulated, small_card

pytestmark = [pytest.mark.slow, pytest.mark.simulates]

KERNELS = {
    "decode": (cases.decode([400, 400, 400], 4, 4, 64), MosaicAttention),
    "storing": (cases.decode([900, 9], stores=True), MosaicAttention),
    "ragged": (cases.attention("ragged", ((20, 70),), head_dim=64), MosaicAttention),
    "experts": (cases.EXPERTS["decode"], MosaicExperts),
}
PROXY_FENCE = r"fence\.proxy\.async[^;]*;"


def error_of(architecture, kernel, pattern="", replacement=""):
    case, backend = KERNELS[kernel]
    changes = []

    def edit(ptx):
        edited, count = re.subn(pattern, replacement, ptx)
        changes.append(count)
        return edited

    try:
        with simulated(architecture, edit=edit):
            return case.error(backend(small_card(architecture)))
    finally:
        assert any(changes), "the PTX has no such instruction"


def one_more(found):
    return f"{found[1]}{int(found[2]) + 1};"


# The architecture, the kernel, the text to replace, its replacement, and the simulator's message.
FAULTS = {
    "no-proxy-fence-before-wgmma": (
        ("sm_90", "decode", PROXY_FENCE, ""),
        r"no proxy fence lies between a plain store .* at `wgmma",
    ),
    "no-proxy-fence-before-a-tma-store": (
        ("sm_90", "experts", PROXY_FENCE, ""),
        r"no proxy fence lies between a plain store .* at `@\S+ cp\.async\.bulk",
    ),
    "no-proxy-fence-before-a-refill": (
        ("sm_120", "experts", PROXY_FENCE, ""),
        "no proxy fence lies between a plain load and TMA's write",
    ),
    "no-wgmma-wait-before-a-refill": (
        ("sm_90", "experts", r"wgmma\.wait_group[^;]*;", ""),
        "overwritten while wgmma",
    ),
    "too-high-an-arrival-count": (
        ("sm_90", "decode", r"(mbarrier\.init[^,]*,)[^;]*", r"\1 1000"),
        "deadlock at `mbarrier",
    ),
    "too-low-an-arrival-count": (
        ("sm_90", "decode", r"(mbarrier\.init[^,]*,)[^;]*", r"\1 64"),
        "more arrivals than it expects",
    ),
    "a-cp.async-wait-count-one-too-high": (
        ("sm_80", "decode", r"(cp\.async\.wait_group\s+)([1-9]\d*);", one_more),
        "while a copy into it is in flight",
    ),
    "no-barriers": (("sm_80", "decode", r"bar\.sync[^;]*;", ""), "race: no barrier"),
    "no-wait-for-a-tma-store": (
        ("sm_90", "experts", r"cp\.async\.bulk\.wait_group[^;]*;", ""),
        "ends with copies or products in flight",
    ),
    "more-registers-than-were-given-up": (
        ("sm_90", "ragged", r"(setmaxnreg\.inc\S*) \d+", r"\1 232"),
        "deadlock at .*setmaxnreg",
    ),
    "no-proxy-fence-after-the-kv-write": (
        ("sm_90", "storing", r"fence\.proxy\.async\.global;", ""),
        "no proxy fence lies between a store to global memory and TMA's read",
    ),
    "no-wait-for-the-kernel-before": (
        ("sm_90", "experts", r"griddepcontrol\.wait;", ""),
        "global memory is used before the wait",
    ),
    "a-merge-that-does-not-wait-its-turn": (
        ("sm_80", "storing", r"(atom\S*add\S* (%r\d+)[^;]*;)", r"\1 mov.b32 \2, 6;"),
        "race: a thread block",
    ),
    "blocks-that-do-the-same-work": (
        ("sm_80", "decode", "%ctaid.x", "0"),
        "a thread block writes what another has used",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(name):
    planted, message = FAULTS[name]
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        error_of(*planted)


@pytest.mark.parametrize(
    "planted",
    [
        ("sm_90", "ragged", r"(%rd\d+, p, 1, 1), 1;", r"\1, 0;"),
        ("sm_80", "decode", r"(ldmatrix\S*)\.trans", r"\1"),
    ],
    ids=["no-transpose-bit-for-v", "ldmatrix-without-trans"],
)
def test_a_wrong_layout_gives_a_wrong_result(planted):
    assert error_of(*planted[:2]) < 0.01
    assert error_of(*planted) > 0.5
