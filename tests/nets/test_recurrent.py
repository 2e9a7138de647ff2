import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence

from randori.nets.recurrent import Recurrent


@pytest.mark.slow
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
@given(st.lists(st.integers(1, 8), min_size=1, max_size=20), st.sampled_from([1, 5, 16, 70]))
def test_it_matches_pytorchs_own_whatever_junk_that_is_padded_with(kind, fused, lengths, size):
    torch.manual_seed(size)
    lengths = sorted(lengths, reverse=True)
    theirs = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}[kind](3, size)
    ours = Recurrent(kind, 3, size)
    ours.allow_fusing = fused
    pairs = [(theirs.weight_ih_l0, theirs.bias_ih_l0), (theirs.weight_hh_l0, theirs.bias_hh_l0)]
    ours.first.data, ours.second.data = (torch.vstack([w.T, b]).detach() for w, b in pairs)
    memory = torch.randn(len(lengths), ours.memory_size)
    padded = torch.randn(64, len(lengths), 3)
    real = torch.arange(64)[:, None] < torch.tensor(lengths)
    padded[~real] *= 1000
    grads = torch.randn(sum(lengths), size)

    start = tuple(part[None].contiguous() for part in memory.split(size, dim=1))
    wanted = theirs(padded.requires_grad_(), start if kind == "lstm" else start[0])[0][real]
    (wanted * grads).sum().backward()
    packed = pack_padded_sequence(padded.detach(), lengths)
    found, _ = ours(packed.data.requires_grad_(), memory, packed.batch_sizes.numpy())
    (found * grads).sum().backward()

    close = {"rtol": 1e-3, "atol": 3e-5}
    torch.testing.assert_close(found, wanted, **close)
    torch.testing.assert_close(packed.data.grad, padded.grad[real], **close)
    for own, (weight, bias) in zip((ours.first, ours.second), pairs, strict=True):
        torch.testing.assert_close(own.grad, torch.vstack([weight.grad.T, bias.grad]), **close)


def test_inputs_of_the_wrong_shape_never_reach_the_kernel():
    with pytest.raises(ValueError, match="shapes"):
        Recurrent("gru", 3, 4).infer(np.zeros((2, 3), np.float32), np.zeros((1, 4), np.float32))
