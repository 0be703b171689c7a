"""What the papers' models do differently on large data, each against what they do on small data."""

import pytest
import torch

from dist_rec.core.ragged import Ragged
from dist_rec.nn.bags import ItemBags
from dist_rec.nn.decoder import Head


@pytest.mark.parametrize("layers", [1, 2])
def test_a_head_gives_many_users_the_distances_and_gradients_of_their_whole_outputs(layers):
    torch.manual_seed(0)
    head = Head(12, 90, layers)
    fused = torch.randn(300, 12, requires_grad=True)
    positives = ItemBags.of(Ragged.from_lists([torch.randperm(90)[: n % 7].tolist() for n in range(300)]))
    targets = torch.rand(len(positives.items))
    rows = torch.zeros(300, 90).index_put((positives.users, positives.items), targets)
    plain = (head.out(head.hidden(fused)) - rows).norm(dim=1)
    found = head(fused, positives, targets)
    torch.testing.assert_close(found, plain)
    gradients = (torch.autograd.grad(each.sum(), [fused, *head.parameters()]) for each in (found, plain))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
