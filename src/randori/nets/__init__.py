"""Every network that acts, so that an agent loads without its algorithm."""

import torch

from randori.base.threads import cpu_quota

# PyTorch counts the host's cores, and threads beyond a container's quota only get it throttled.
if (_quota := cpu_quota()) is not None and torch.get_num_threads() > _quota:
    torch.set_num_threads(_quota)
