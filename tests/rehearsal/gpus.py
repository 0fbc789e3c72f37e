"""The GPUs that suites are rehearsed as."""

from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    major: int
    minor: int
    multi_processor_count: int

    @property
    def sm(self):
        return 10 * self.major + self.minor

    @property
    def capability(self):
        return f"{self.major}.{self.minor}"


GPUS = {
    gpu.sm: gpu
    for gpu in (
        Gpu("NVIDIA A100-SXM4-80GB", 8, 0, 108),
        Gpu("NVIDIA A10", 8, 6, 72),
        Gpu("NVIDIA L40S", 8, 9, 142),
        Gpu("NVIDIA H100 80GB HBM3", 9, 0, 132),
        Gpu("NVIDIA B200", 10, 0, 148),
        Gpu("NVIDIA B300", 10, 3, 148),
        Gpu("NVIDIA Thor", 11, 0, 20),
        Gpu("NVIDIA GeForce RTX 5090", 12, 0, 170),
    )
}
