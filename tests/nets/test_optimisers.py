import pytest
import torch

from randori import RandoriError
from randori.nets.optimisers import SGD, Adam


def test_steps_equal_pytorchs_adam_with_clipping():
    generator = torch.Generator().manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape, generator=generator)) for shape in [(2, 3), (4,)]]
    theirs = [torch.nn.Parameter(each.detach().clone()) for each in ours]
    adam, reference = Adam(ours), torch.optim.Adam(theirs, lr=0.1, eps=1e-5)
    for scale in [1, 1e-5, 0.01, 3] * 5:
        adam.zero_gradient()
        reference.zero_grad()
        for parameters in (ours, theirs):
            (scale * sum(each.sin().sum() for each in parameters)).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs, 0.5)
        reference.step()
        assert adam.step(0.1, 0.5) == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(ours, theirs)


def test_a_gradient_that_is_not_finite_leaves_the_weights_alone():
    weights = torch.nn.Parameter(torch.ones(2))
    adam = Adam([weights])
    weights.grad[0] = torch.nan
    with pytest.raises(RandoriError, match="diverged"):
        adam.step(0.1, None)
    assert weights.tolist() == [1, 1]


@pytest.mark.parametrize("kind", [Adam, SGD])
def test_momentum_and_decay_equal_pytorchs_across_a_restore(kind):
    ours, theirs = (torch.nn.Parameter(torch.linspace(-1, 2, 5)) for _ in range(2))
    reference = torch.optim.SGD([theirs], lr=0.1, momentum=0.8)
    if kind is Adam:
        reference = torch.optim.Adam([theirs], lr=0.1, betas=(0.8, 0.999), eps=1e-5)
    state = kind([ours]).state()
    for _ in range(10):
        (optimiser := kind([ours])).restore(state)
        reference.zero_grad()
        (ours.sin().sum() + theirs.sin().sum()).backward()
        theirs.data *= 1 - 0.1 * 0.3
        reference.step()
        optimiser.step(0.1, None, momentum=0.8, weight_decay=0.3)
        state = optimiser.state()
    torch.testing.assert_close(ours, theirs)


def test_after_confined_steps_the_other_weights_move_no_faster_than_at_a_start():
    weights = torch.nn.Parameter(torch.zeros(2))
    optimiser = Adam([weights])
    for step in range(510):
        weights.grad.fill_(1)
        optimiser.freeze({weights: torch.tensor([1, 0])}) if step < 500 else optimiser.release()
        optimiser.step(0.1, None)
    assert weights[1].item() == pytest.approx(-1, abs=1e-3)
