"""Which vector instructions the compiled code may use. Numba's settings, such as NUMBA_CPU_FEATURES, are honoured."""

from llvmlite import binding
from numba import config


def _features() -> list[str]:
    given = config.CPU_FEATURES  # type: ignore[attr-defined]
    if given is None:
        given = binding.get_host_cpu_features().flatten() if config.ENABLE_AVX else ""  # type: ignore[attr-defined]
    return given.split(",")


HAS_AVX512 = "+avx512f" in _features()
"""There are 32 registers of 16 floats each. AVX2 has room for only 8 such vectors."""
HAS_BYTE_COMPRESS = "+avx512vbmi2" in _features()
"""One instruction packs the chosen bytes of a vector together."""
HAS_BFLOAT16 = "+avx512bf16" in _features()
"""One instruction multiplies pairs of bfloat16 values and adds them to floats: twice the products of float32."""
