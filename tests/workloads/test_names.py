import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harl import HarlError
from harl.workloads.catalogue import FAMILIES
from harl.workloads.names import parse


@pytest.mark.parametrize(
    "typed",
    [
        "GEMM:512X256X64",
        "gemm:512,256,64",
        "gemm:512\u00d7256\u00d764",
        " gemm : 512 x 256 x 64 ",
        "gemm:512x256x64, dtype = float32",
        "gemm:512x256x64:dtype=float32",
    ],
)
def test_other_spellings_equal_the_clean_one(typed):
    assert parse(typed) == parse("gemm:512x256x64")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("gem:8x8x8", "Did you mean 'gemm'"),
        ("gemm", "takes 3 sizes, not 0"),
        ("gemm:8x8", "Type gemm:MxNxK"),
        ("gemm:8x0x8", "N must be at least 1"),
        ("gemm:-8x8x8", "M must be at least 1"),
        ("gemm:8x8x8.5", "K must be a whole number"),
        ("gemm:8x8x99999999999", "too large"),
        ("gemm:8x8x8,stride=2", "no option 'stride'"),
        ("conv2d:8x8x3x4,stride=0", "stride must be at least 1"),
        ("conv2d:8x8x3x4,stride=1,stride=2", "given twice"),
        ("conv2d:2x2x3x4,kernel=7,padding=0", "doesn't fit"),
        ("softmax:8x8,dtype=int8", "dtype is one of"),
        ("dense:8x8x8,activation=gelu,dtype=int8", "floating-point"),
    ],
)
def test_a_bad_name_says_what_is_wrong(typed, message):
    with pytest.raises(HarlError, match=message):
        parse(typed).tensors()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_examples_in_the_help_are_valid(name):
    assert len(parse(f"{name}:{FAMILIES[name].example}").tensors()) >= 2


@given(st.sampled_from(sorted(FAMILIES)), st.text("0123456789x,=-. stridekernl\u0663", max_size=24))
def test_any_text_gives_a_workload_or_our_error(family, rest):
    with contextlib.suppress(HarlError):
        assert min(parse(f"{family}:{rest}").sizes) >= 1
