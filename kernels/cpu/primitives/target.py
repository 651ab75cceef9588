"""The CPU that Numba compiles for. What is found here changes speed, never bits."""

from numba.core.registry import cpu_target

TRIPLE, NAME, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES = sorted(feature[1:] for feature in _features.split(",") if feature.startswith("+"))
IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))

HAS_FLOAT16 = IS_ARM or "f16c" in FEATURES

# `vdpbf16ps` is two fma in a row, the odd element's first, on a pair of bfloat16. AMD's cores run it at the rate of one
# fma. It is left out on Intel's, where its speed has not been measured.
HAS_PAIRS = "avx512bf16" in FEATURES and NAME.startswith("znver")

# Vectors of 16 sums that fit the registers, beside the operands.
ACCUMULATORS = 24 if "avx512f" in FEATURES else 6
