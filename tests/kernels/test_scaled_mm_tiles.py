"""Every tile of every SM. Shapes are ragged, and chosen for the simulator's 4 multiprocessors."""

import re

import pytest
import torch

import llmkern
from llmkern.sim.ptx.module import demangle
from support.machine_code import Compiled
from support.quantization import FP8, INT8, check_product, product

int8_places = pytest.mark.places(
    "sm80", "sm90", "gpu", full=["sm86", "sm89", "sm100", "sm120"], kernel="scaled_mm_int8"
)
fp8_places = pytest.mark.places(
    "sm89",
    "sm90",
    "sm100",
    "sm120",
    "gpu",
    full=["sm90-12.2", "sm100-12.8", "sm103", "sm121"],
    kernel="scaled_mm_fp8",
)

# Tokens, channels and K.
SHAPES = {
    "narrow": (13, 333, 1040),
    "narrow, split": (3, 61, 2112),
    "narrow, deep": (16, 270, 3088),
    "middle": (29, 331, 1808),
    "wide": (37, 331, 1808),
    "wide, split": (50, 59, 2080),
    "wide, many tokens": (101, 70, 144),
    "large": (150, 268, 1040),
    "large, one wave": (120, 400, 144),
    "large, 192 channels": (140, 376, 1040),
    "large, whole waves": (500, 512, 144),
    "largest, several waves": (263, 523, 336),
}


def check_tile(place, shape, dtype, **options):
    out_dtype = torch.float16 if SHAPES[shape][0] % 2 else torch.bfloat16
    check_product(product(*SHAPES[shape], dtype, place.device, out_dtype, **options))
    if place.gpu:
        gemm, *reduction = place.gpu.launches
        assert len(reduction) == ("split" in shape)
        own = "wgmma.mma_async" if place.sm == 90 else "mma.sync"
        assert gemm.count("tcgen05.mma" if place.sm // 10 == 10 and dtype == FP8 else own)


@int8_places
@pytest.mark.parametrize("shape", SHAPES)
def test_int8_is_right_on_its_generations_tensor_cores(place, shape):
    azp = torch.randint(-128, 128, (SHAPES[shape][0], 1), dtype=torch.int32, device=place.device)
    check_tile(place, shape, INT8, azp=azp)


@fp8_places
@pytest.mark.parametrize("shape", SHAPES)
def test_fp8_is_right_on_its_generations_tensor_cores(place, shape):
    check_tile(place, shape, FP8)


@pytest.mark.places("sm89", "sm90", "gpu", full=["sm100", "sm120"], kernel="scaled_mm_fp8")
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if "large" in shape])
def test_fast_fp8_is_right(place, shape):
    check_tile(place, shape, FP8, use_fast_accum=True)


each_source = pytest.mark.parametrize(
    ("sm", "dtype"), [(80, INT8), (90, INT8), (89, FP8), (90, FP8), (100, FP8)], ids=str
)


def compiled(sm, dtype, cuda="cu129"):
    return Compiled.of(f"{cuda}-sm{sm}", "scaled_mm_int8" if dtype == INT8 else "scaled_mm_fp8")


@each_source
def test_these_shapes_reach_every_kernel_that_is_compiled(sm, dtype):
    with llmkern.sim.device(sm) as gpu:
        gpu.execute = False
        for shape in SHAPES.values():
            for fast in (False, True):
                llmkern.scaled_mm(**product(*shape, dtype), use_fast_accum=fast)
    names = re.findall(r"Function (\S+):", compiled(sm, dtype).cuobjdump("-res-usage"))
    assert {launch.kernel for launch in gpu.launches} == set(map(demangle, names))


@each_source
def test_no_kernel_spills_or_has_its_wgmmas_serialised(sm, dtype):
    built = compiled(sm, dtype)
    assert set(re.findall(r"STACK:(\d+)", built.cuobjdump("-res-usage"))) == {"0"}
    assert "Performance Loss" not in built.messages


@pytest.mark.parametrize("cuda", ["cu129", pytest.param("cu122", marks=pytest.mark.full)])
def test_hoppers_large_kernels_start_with_the_registers_that_they_deal_out(cuda):
    """If one started with fewer, its consumers would wait for theirs for ever."""
    built = compiled(90, FP8, cuda)
    at_launch = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", built.cuobjdump("-res-usage")))
    dealt = {
        name: sorted(int(text.split()[-1], 16) for _, text in code if "USETMAXREG" in text)
        for name, code in built.kernels().items()
    }
    assert any(dealt.values())
    for name in filter(dealt.get, dealt):
        producer, consumer = dealt[name]
        assert producer + 2 * consumer <= 3 * int(at_launch[name]), name


@pytest.mark.hardware
@pytest.mark.places("gpu")
@pytest.mark.parametrize("dtype", [INT8, FP8], ids=str)
@pytest.mark.parametrize("m", [1, 16, 33, 64, 129, 1000, 4099])
@pytest.mark.parametrize(("n", "k"), [(1280, 3420), (3420, 1280), (4096, 14336), (15360, 3840)])
def test_the_layers_of_real_models_are_right(place, dtype, m, n, k):
    if dtype == FP8 and place.sm < 89:
        pytest.skip("FP8 needs sm89")
    for fast in (False, True):
        check_product(product(m, n, k, dtype, place.device, use_fast_accum=fast))
