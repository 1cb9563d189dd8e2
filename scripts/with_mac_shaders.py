"""Runs a torch-metalq command on an NVIDIA GPU with exactly the shader text and tiles of a Mac.

python scripts/with_mac_shaders.py bench model --shape llama-3-8b --contenders plain llama.cpp
"""

import sys

from torch_metalq._cli import main
from torch_metalq._device import device_for, present_device
from torch_metalq._device.cuda import cuda_backend
from torch_metalq._device.device import Selection
from torch_metalq._plan.profiles import APPLE

if __name__ == "__main__":
    device = device_for(present_device("cuda"))
    device._selection = Selection(cuda_backend(device.torch.index, APPLE), "the Mac's shaders")
    sys.exit(main(sys.argv[1:]))
