"""A guard against a race in the MKL that torch ships, which would make CPU runs unrepeatable."""

import torch

_FUNCTIONS = (torch.sin, torch.cos, torch.exp, torch.log, torch.sqrt, torch.tanh)


def choose_cpu_kernels() -> None:
    """Call it before a model's first forward pass.

    MKL 2024 chooses a function's kernel at its first call. If two threads make that call together, one may
    get a kernel that is right to only four digits. A single value is computed by one thread.
    """
    for dtype in (torch.float32, torch.float64):
        for function in _FUNCTIONS:
            function(torch.ones(1, dtype=dtype, device="cpu"))
