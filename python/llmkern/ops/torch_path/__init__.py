"""Each op in plain PyTorch, for tensors that are not on a GPU. They take the op's own arguments."""
