"""Gives a Python a stand-in for libcuda.so.1. STANDIN_GPUS names its GPUs; STANDIN_STATUS is what cuInit gives."""

import ctypes
import hashlib
import os
import sys

NAMES = os.environ.get("STANDIN_GPUS", "Simulated").split(",")
MIG = "STANDIN_MIG" in os.environ  # GPUs of one name are then slices of one card
MAJOR = int(os.environ.get("STANDIN_CAPABILITY", 8))


def answering(value):
    def function(pointer, *arguments):
        pointer.contents.value = value(*arguments)
        return 0

    return staticmethod(function)


def attributes(device):
    pci = {50: 0, 33: 0xA0 + device, 34: 0}
    return {16: 16, 18: NAMES[device] == "Orin", 75: MAJOR, 76: 7, 108: 4 << 20, **pci}


class Library:
    cuInit = staticmethod(lambda flags: int(os.environ.get("STANDIN_STATUS", 0)))
    cuDriverGetVersion = answering(lambda: int(os.environ.get("STANDIN_CUDA", 13000)))
    cuDeviceGetCount = answering(lambda: len(NAMES))
    cuDeviceGet = answering(lambda ordinal: ordinal)
    cuDeviceGetName = answering(lambda size, device: NAMES[device].encode())
    cuDeviceGetUuid = answering(lambda device: hashlib.sha256(NAMES[device].encode()).hexdigest()[:16].encode())
    cuDeviceGetUuid_v2 = answering(
        lambda device: hashlib.sha256((NAMES[device] + f"{device}" * MIG).encode()).hexdigest()[:16].encode()
    )
    cuDeviceTotalMem_v2 = answering(lambda device: 8 << 30)
    cuDeviceGetAttribute = answering(lambda which, device: attributes(device)[which])

    @staticmethod
    def cuGetErrorName(status, pointer):
        pointer.contents.value = b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"


def patched(self, name, *arguments, original=ctypes.CDLL.__init__, **options):
    original(self, None if name == "libcuda.so.1" else name, *arguments, **options)
    if name == "libcuda.so.1":
        vars(self).update({key: getattr(Library, key) for key in dir(Library) if key.startswith("cu")})


ctypes.CDLL.__init__ = patched
if os.environ.get("STANDIN_PYCUDA") == "absent":
    sys.modules["pycuda"] = None
