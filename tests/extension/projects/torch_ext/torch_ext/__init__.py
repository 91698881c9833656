import torch  # noqa: F401

from torch_ext._C import describe  # noqa: F401
