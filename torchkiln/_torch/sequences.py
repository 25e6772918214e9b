"""The functions behind `torch.nn.utils.rnn`, each as Python calls it and as TorchScript does."""

import torch

aten = torch.ops.aten

PACK_SEQUENCES = (torch._pack_padded_sequence, aten._pack_padded_sequence)
UNPACK_SEQUENCES = (torch._pad_packed_sequence, aten._pad_packed_sequence)
PAD_SEQUENCES = (torch._C._nn.pad_sequence, aten.pad_sequence)
