"""The work that `aee-bench gpu` gives PyTorch. The first argument names it, and its results are printed."""

import importlib
import json
import os
import sys
import time
from typing import Any

# PyTorch is the user's own, so there are no types to check it against.
torch: Any = importlib.import_module("torch")

STEP_MIB = 64


def locate() -> None:
    """Prints where this Python is, and the directories that it loads code from."""
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")
    modules = [path for path in sys.path[1:] if os.path.isdir(path)]
    libraries = [path for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if os.path.isdir(path)]
    trees = [os.path.abspath(path) for path in (sys.prefix, sys.base_prefix, *modules, *libraries)]
    print(json.dumps({"program": sys.executable, "modules": modules, "trees": trees}))


def multiply() -> None:
    """Prints how many GPUs there are, and the sum of a product if there is one."""
    print(torch.cuda.device_count())
    if torch.cuda.is_available():
        ones = torch.ones(64, 64, device="cuda")
        print(int(ones.mm(ones).sum()))


def load() -> None:
    """Tries to read `.env`, and then brings data to the GPU through worker processes, as training does."""
    try:
        with open(".env") as file:
            print(file.read())
    except PermissionError:
        print("denied")
    batches = torch.utils.data.DataLoader(range(100), batch_size=10, num_workers=2, pin_memory=True)
    print(sum(int(batch.cuda().sum()) for batch in batches))


def allocate(total_mib: int, seconds: float) -> None:
    """Takes GPU memory in steps, printing the total after each, and keeps it for a while."""
    kept: list[object] = []
    while len(kept) * STEP_MIB < total_mib:
        kept.append(torch.ones(STEP_MIB << 20, dtype=torch.uint8, device="cuda"))
        torch.cuda.synchronize()
        print(len(kept) * STEP_MIB, flush=True)
    time.sleep(seconds)


def compute(seconds: float) -> None:
    """Prints how many large products are finished in each second."""
    matrix = torch.rand(4096, 4096, device="cuda")
    matrix.mm(matrix)
    torch.cuda.synchronize()
    start, count = time.monotonic(), 0
    while time.monotonic() < start + seconds:
        matrix.mm(matrix)
        torch.cuda.synchronize()
        count += 1
    print(count / (time.monotonic() - start))


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
