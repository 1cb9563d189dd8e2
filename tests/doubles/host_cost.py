"""What one packed call costs the host on the MPS route, beside a tiny F.linear on the CPU.

python -m tests.doubles.host_cost

It runs on Linux, on the fake device with its kernels switched off. So it counts the dispatcher, the
bridge and the fake's own checks, and nothing of Apple's.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

import torch_metalq as mq
from tests.doubles import fake_mps
from torch_metalq._measure.timing import medians, seconds_each

CALLS, ROUNDS = 2000, 31


def main() -> None:
    fake_mps.install()
    tiny_x, tiny_weight = torch.randn(1, 8), torch.randn(8, 8)
    settings = {"format": "q4_0", "device": "mps", "dtype": torch.float16}
    linear = mq.QuantLinear(256, 256, bias=False, **settings)
    moe = mq.QuantMoE(8, 256, 64, **settings)
    x = torch.randn(1, 256, dtype=torch.float16).to("mps")
    ids, weights = torch.tensor([[3, 5]]).to("mps"), x[:, :2]
    calls: dict[str, Callable[[], object]] = {
        "F.linear, 8 x 8, CPU": lambda: F.linear(tiny_x, tiny_weight),
        "QuantLinear": lambda: linear(x),
        "QuantMoE": lambda: moe(x, ids, weights),
    }
    with torch.no_grad():
        # The self-test needs the kernels.
        for call in calls.values():
            call()
        with fake_mps.kernels_off():
            rounds = [
                [seconds_each([call] * CALLS, tiny_x.device) for call in calls.values()]
                for _ in range(ROUNDS)
            ]
    times = medians(rounds)
    for name, seconds in zip(calls, times, strict=True):
        print(f"{name:22} {seconds * 1e6:6.1f} us  {seconds / times[0]:5.1f}x")


if __name__ == "__main__":
    main()
