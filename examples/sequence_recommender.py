"""Trains a self-attentive recommender on jagged batches of histories, with host fallbacks forbidden.

No history is padded, and attention does no work between two users.
"""

import argparse

import torch
from torch import nn
from torch.nn import functional

from torch_custom import readback

DEVICE, ITEMS, GENRES, WIDTH, HEADS = "custom", 200, 10, 32, 4


def histories(users):
    """Each user has a favourite genre, from which come most of their items and the next one."""
    lengths = torch.empty(users).exponential_(1 / 15).long() + 5
    favourites = torch.randint(GENRES, (users,))
    genres = favourites.repeat_interleave(lengths)
    genres = genres.where(torch.rand(genres.shape) < 0.7, torch.randint_like(genres, GENRES))
    items, following = (
        (each + GENRES * torch.randint_like(each, ITEMS // GENRES)).to(DEVICE)
        for each in (genres, favourites)
    )
    return torch.nested.nested_tensor_from_jagged(items, lengths=lengths.to(DEVICE)), following


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.norm = nn.Embedding(ITEMS, WIDTH), nn.LayerNorm(WIDTH)
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.relevance, self.scores = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, ITEMS)

    def forward(self, history):
        x = self.items(history)
        heads = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in self.projections)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = self.norm(x + attended.transpose(1, 2).flatten(2))
        return self.scores((x * self.relevance(x).softmax(1)).sum(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    model = Recommender().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with readback.strict():
        for _ in range(steps):
            history, following = histories(64)
            optimizer.zero_grad()
            functional.cross_entropy(model(history), following).backward()
            optimizer.step()
        history, following = histories(500)
        best = model(history).topk(ITEMS // GENRES).indices
        hits = (best == following[:, None]).any(1).float().mean().item()
    print(f"next item among the best {ITEMS // GENRES} of {ITEMS}: {hits:.2f}")


if __name__ == "__main__":
    main()
