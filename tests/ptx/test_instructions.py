"""Small PTX programs, against results that follow from the ISA's text. They need no compiler."""

import numpy as np
import pytest

from tests.ptx import Fault, Unsupported
from tests.ptx.global_memory import GlobalMemory
from tests.ptx.launch import Program
from tests.ptx.machine import Launch
from tests.ptx.parser import parse

# Each thread runs the body, and then stores %r0. It has its number in %r1, and its address in %rd0.
KERNEL = """
.visible .entry test(.param .u64 .ptr .align 256 out)
{
    .reg .pred %p<2>;
    .reg .b16 %rs<2>;
    .reg .b32 %r<3>;
    .reg .b64 %rd<2>;
    .shared .align 16 .b8 __dynamic_shmem__0;
    mov.u32 %r1, %tid.x;
    ld.param.b64 %rd0, [out];
    mad.wide.u32 %rd0, %r1, 4, %rd0;
    BODY
    st.global.b32 [%rd0], %r0;
    ret;
}
"""
THREADS = np.arange(128)
# Each thread stores its number in shared memory, and then loads that of its mirror image.
EXCHANGE = """
    mov.u32 %r2, __dynamic_shmem__0;
    mad.lo.s32 %r0, %r1, 4, %r2;
    st.shared.b32 [%r0], %r1;
    BARRIER
    mad.lo.s32 %r0, %r1, -4, %r2;
    ld.shared.b32 %r0, [%r0+508];
"""


def run(body):
    out = np.zeros(128, np.uint32)
    memory = GlobalMemory([out])
    parameters = np.array(memory.addresses, np.uint64).view(np.uint8)
    Program(parse(KERNEL.replace("BODY", body))).run(Launch(1, 128, 512, 32, parameters, memory))
    return out


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("add.s32 %r0, 0x7FFFFFFF, 2;", 0x80000001),
        ("div.s32 %r0, -7, 2;", 2**32 - 3),
        ("rem.s32 %r0, -7, 2;", 2**32 - 1),
        ("mul.hi.s32 %r0, -2, 0x7FFFFFFF;", 0xFFFFFFFF),
        ("mul.hi.u32 %r0, -2, 0x7FFFFFFF;", 0x7FFFFFFE),
        ("mul.wide.s32 %rd1, -1, 2; mov.b64 {%r2, %r0}, %rd1;", 0xFFFFFFFF),
        ("shr.s32 %r0, 0x80000000, 99;", 0xFFFFFFFF),
        ("shr.u32 %r0, 0x80000000, 32;", 0),
        ("shl.b32 %r0, 1, 256;", 0),
        ("bfe.u32 %r0, 0xABCD, 4, 8;", 0xBC),
        ("prmt.b32 %r0, 0x03020180, 0x07060504, 0x8174;", 0xFF010704),
        ("cvt.s8.s32 %r0, 0x180;", 0xFFFFFF80),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000;", 0x3F803F82),  # Ties go to even.
        ("mov.b16 %rs0, 0x7E38; cvt.rn.f16x2.e4m3x2 %r0, %rs0;", 0x5F003C00),  # 448 and 1.
        ("max.f32 %r0, 0f7FC00000, 0f3F800000;", 0x3F800000),
        ("max.NaN.f32 %r0, 0f7FC00000, 0f3F800000;", 0x7FC00000),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 2, %p0;", 2),
        ("setp.neu.f32 %p0, 0f7FC00000, 0f00000000; selp.b32 %r0, 1, 2, %p0;", 1),
        ("ex2.approx.ftz.f32 %r0, 0fC3000000;", 0),  # 2^-128 is subnormal.
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F7FFFFE, 0fBF800000;", 0xA8800000),  # -2^-46.
        ("shfl.sync.bfly.b32 %r0, %r1, 5, 31, -1;", THREADS ^ 5),
        ("shfl.sync.idx.b32 %r0, %r1, 3, 31, -1;", THREADS // 32 * 32 + 3),
        ("", 0xFFFFFFFF),  # A register starts as NaN.
        (EXCHANGE.replace("BARRIER", "bar.sync 0;"), 127 - THREADS),
    ],
)
def test_results(body, expected):
    np.testing.assert_array_equal(run(body), expected)


def test_threads_that_leave_a_loop_at_different_times_meet_again():
    body = """
        mov.b32 %r0, 0;
        mov.b32 %r2, 0;
    again:
        add.s32 %r0, %r0, %r2;
        add.s32 %r2, %r2, 1;
        setp.gt.s32 %p0, %r2, %r1;
        @!%p0 bra again;
        shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;
    """
    np.testing.assert_array_equal(run(body), THREADS.cumsum()[THREADS ^ 1])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("st.global.b32 [%rd0+4], %r1;", "outside every buffer"),
        ("ld.global.b32 %r0, [%rd0+-4];", "outside every buffer"),
        ("ld.global.v2.b32 {%r0, %r2}, [%rd0];", "not aligned to 8 bytes"),
        ("ld.shared.b32 %r0, [__dynamic_shmem__0+512];", "outside shared memory"),
        (EXCHANGE.replace("BARRIER", ""), "race"),
        ("bar.sync 1, 256;", "deadlock"),
    ],
)
def test_faults(body, message):
    with pytest.raises(Fault, match=message):
        run(body)


@pytest.mark.parametrize(
    "statement",
    ["popc.b32 %r0, %r1;", "add.sat.s32 %r0, %r1, 1;", "mov.u32 %r0, %clock;", ".local .b8 x[4];"],
)
def test_what_it_lacks_is_refused_even_where_no_thread_goes(statement):
    with pytest.raises(Unsupported, match=r"popc\.b32|add\.sat\.s32|%clock|\.local"):
        run(f"bra end; {statement} end:")
