"""A stand-in for PyTorch. It needs the GPU's device node, and shows its use of memory in its process name."""

import ctypes
import os
from types import SimpleNamespace

PR_SET_NAME = 15
uint8 = "uint8"
taken_mib = 0


class Tensor:
    def __init__(self, total):
        self.total = total

    def mm(self, other):
        return Tensor(self.total * int(other.total**0.5))

    def sum(self):
        return self.total

    def cuda(self):
        return self


def device_count():
    try:
        os.close(os.open("/dev/nvidia1", os.O_RDWR))
    except OSError:
        return 0
    return 1


def ones(rows, columns=1, dtype=None, device=None):
    global taken_mib
    taken_mib += rows * columns >> 20
    ctypes.CDLL(None).prctl(PR_SET_NAME, f"fake-torch{taken_mib}".encode())
    return Tensor(rows * columns)


def data_loader(items, batch_size, **_):
    return [Tensor(sum(items[start : start + batch_size])) for start in range(0, len(items), batch_size)]


cuda = SimpleNamespace(device_count=device_count, is_available=device_count, synchronize=lambda: None)
utils = SimpleNamespace(data=SimpleNamespace(DataLoader=data_loader))
