"""What kernels need to know of a processor."""

from typing import NamedTuple, Self


class Processor(NamedTuple):
    vector_bytes: int
    has_masks: bool
    """Whether a masked load or store costs no more than a plain one."""
    converts_float16: bool

    @classmethod
    def of(cls, triple: str, features: str) -> Self:
        present = features.split(",")
        has_masks = "+avx512bw" in present and "+avx512vl" in present
        vector_bytes = 64 if has_masks else 32 if "+avx" in present else 16
        return cls(
            vector_bytes, has_masks, "+f16c" in present or triple.startswith(("aarch64", "arm64"))
        )
