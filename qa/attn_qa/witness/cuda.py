"""Report the GPUs on which this process holds a CUDA context. Asking loads and starts nothing."""

import contextlib
import os
import sys

from . import attempts, events

_CAPABILITY_ATTRIBUTES = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_reported: set[str] = set()


def report_contexts() -> None:
    if not (events.SETTINGS.get("capability") or events.SETTINGS.get("observe")):
        return
    with contextlib.suppress(Exception):  # The driver's library is not loaded, or a test has mocked ctypes.
        for capability in _capabilities() - _reported:
            _reported.add(capability)
            events.write("context", capability=capability)


def allocations() -> int:
    """How often torch has taken memory on a GPU. A test during which that changes has used one."""
    with contextlib.suppress(Exception):  # torch is not loaded, or is a stub.
        torch = sys.modules["torch"]
        if torch.cuda._initialized:  # Tests mock the public functions.
            statistics = map(torch._C._cuda_memoryStats, range(torch._C._cuda_getDeviceCount()))
            return sum(each["allocation"]["all"]["allocated"] for each in statistics)
    return 0


def report_use_by_child() -> None:
    """A process that a test has started uses the GPU on that test's behalf."""
    report_contexts()
    if _reported and attempts.current[0]:
        events.write("used gpu", attempt=attempts.label(attempts.current[0]))


def _capabilities() -> set[str]:
    from ctypes import CDLL, byref, c_int

    driver = CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    # A call that fails, as each does until CUDA has been initialised, leaves its answer at zero.
    count = c_int()
    driver.cuDeviceGetCount(byref(count))
    found = set()
    for ordinal in range(count.value):
        device, active, numbers = c_int(), c_int(), (c_int(), c_int())
        driver.cuDeviceGet(byref(device), ordinal)
        driver.cuDevicePrimaryCtxGetState(device, byref(c_int()), byref(active))
        if active.value:
            for number, attribute in zip(numbers, _CAPABILITY_ATTRIBUTES, strict=True):
                driver.cuDeviceGetAttribute(byref(number), attribute, device)
            found.add(".".join(str(number.value) for number in numbers))
    return found
