import torch

from extras.muon import Muon, orthogonalise, orthogonalise_squares


def test_orthogonalise_keeps_the_singular_vectors_and_evens_the_values():
    torch.manual_seed(0)
    for matrices in (torch.randn(3, 16, 48), torch.randn(3, 48, 16)):
        u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
        core = u.mT @ orthogonalise(matrices, torch.float32) @ vh.mT
        torch.testing.assert_close(core, torch.eye(16).expand(3, -1, -1), atol=0.35, rtol=0)
        torch.testing.assert_close(core.triu(1), torch.zeros_like(core), atol=1e-4, rtol=0)


def test_split_into_squares_a_part_with_a_faint_gradient_moves_as_far_as_the_others():
    matrices = torch.randn(2, 40, 16) * torch.tensor([1e-3] * 16 + [1.0] * 24)[:, None]
    split = orthogonalise_squares(matrices, torch.float32)
    parts = [orthogonalise(part, torch.float32) for part in matrices.split(16, dim=1)]
    torch.testing.assert_close(split, torch.cat(parts, dim=1) * (16 / 40) ** 0.5, atol=1e-3, rtol=0)
    assert split[:, :16].norm() > 10 * orthogonalise(matrices, torch.float32)[:, :16].norm()


def test_muon_follows_torchs_muon_and_adamw():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((24, 8), (24, 8), (8, 16), (5, 8), (8,))]
    ours, theirs = ([weight.clone().requires_grad_() for weight in start] for _ in range(2))
    shared = {"lr": 0.02, "weight_decay": 0.3}
    groups = [{"params": ours[:3], "muon": True} | shared, {"params": ours[3:]} | shared]
    optimizers = [Muon(groups, 0.9, (0.8, 0.9), torch.float32), torch.optim.Muon(theirs[:3], momentum=0.9, **shared)]
    optimizers.append(torch.optim.AdamW(theirs[3:], betas=(0.8, 0.9), **shared))
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[:3], theirs[:3], atol=3e-3, rtol=0)  # torch's works in bf16
    torch.testing.assert_close(ours[3:], theirs[3:])
