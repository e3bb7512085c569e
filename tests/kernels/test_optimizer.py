import pytest
import torch

from lightning_fastpath.kernels.optimizer import BLOCK, Adjustment, Group, clip_factor


@pytest.mark.parametrize("offset", [0, 1])
def test_weights_of_any_size_and_alignment_and_age_are_updated_as_torch_does(kernel_device, offset):
    torch.manual_seed(0)
    sizes = [2 * BLOCK + 5, 0, 1, BLOCK]
    ours, theirs = [torch.nn.Parameter(torch.randn(size + offset, device=kernel_device)[offset:]) for size in sizes], []
    for weight in ours:
        weight.grad = torch.randn(len(weight) + offset, device=kernel_device)[offset:]
        theirs.append(torch.nn.Parameter(weight.detach().clone()))
        theirs[-1].grad = weight.grad / 8
    optimizer = torch.optim.AdamW(theirs, lr=0.1, betas=(0.0, 0.999))
    moments = [[torch.rand_like(weight) for weight in ours] for _ in range(2)]
    steps = [torch.tensor(float(age), device=kernel_device) for age in (0, 3, 50, 100_000)]
    for weight, first, second, step in zip(theirs, *moments, steps, strict=True):
        optimizer.state[weight] = {"exp_avg": first.clone(), "exp_avg_sq": second.clone(), "step": step.cpu().clone()}
    torch.nn.utils.clip_grad_norm_(theirs, 2.0)
    optimizer.step()

    scale, found_inf = (torch.tensor(value, device=kernel_device) for value in (8.0, 0.0))
    group, adjustment = Group(ours, moments, steps), Adjustment(scale, found_inf, max_norm=2.0)
    group.take([weight.grad for weight in ours])
    group.update(optimizer.param_groups[0], adjustment, clip_factor([group], adjustment))
    torch.testing.assert_close([(w, w.grad) for w in ours], [(w, w.grad) for w in theirs], rtol=1e-5, atol=1e-6)
    assert [step.item() for step in steps] == [1, 4, 51, 100_001] and not found_inf


@pytest.mark.parametrize(
    ("adjustment", "stored"), [({}, 0), ({"max_norm": 1e3}, 0), ({"max_norm": 1}, BLOCK + 3), ({"max_value": 2}, 2)]
)
def test_only_gradients_that_change_are_stored(adjustment, stored, monkeypatch):
    builder = pytest.importorskip("triton.runtime.interpreter").InterpreterBuilder
    if torch.cuda.is_available():
        pytest.skip("only the interpreter shows each store")
    weight, gradient, addresses = torch.zeros(BLOCK + 3), torch.ones(BLOCK + 3), []
    gradient[0], gradient[-1] = 3, -3
    store = builder.create_masked_store

    def noting(self, pointers, value, mask, *others):
        addresses.extend(pointers.data[mask.data].tolist())
        return store(self, pointers, value, mask, *others)

    monkeypatch.setattr(builder, "create_masked_store", noting)
    group, adjustment = Group([weight], [], []), Adjustment(**adjustment)
    group.take([gradient])
    group.update(torch.optim.SGD([weight], lr=1).param_groups[0], adjustment, clip_factor([group], adjustment))
    assert torch.equal(weight, -gradient)
    assert sum(0 <= address - gradient.data_ptr() < gradient.nbytes for address in addresses) == stored
