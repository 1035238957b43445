"""Trains a small detector's head to tell squares from background, with host fallbacks forbidden.

A deformable convolution makes the features, roi_align pools them for each proposal, and nms keeps one
box for each object. Needs torchvision.
"""

import argparse

import torch
from torch import nn
from torchvision import ops

from torch_custom import readback

DEVICE, SIZE, SIDE, CHANNELS, BINS = "custom", 48, 12, 8, 4


def scenes(count):
    """Noisy images with one bright square each, and its corner."""
    corners, along = torch.randint(SIZE - SIDE, (count, 2)), torch.arange(SIZE)
    across, down = ((along >= each[:, None]) & (along < each[:, None] + SIDE) for each in corners.T)
    images = (
        torch.randn(count, 1, SIZE, SIZE) / 2 + (down[:, :, None] & across[:, None, :])[:, None]
    )
    return images.to(DEVICE), corners.to(DEVICE)


def regions_at(corners):
    """From images x proposals x 2, rows of an image's number and a box."""
    numbers = torch.arange(len(corners), device=DEVICE)[:, None, None].expand(*corners.shape[:2], 1)
    return torch.cat([numbers, corners, corners + SIDE], 2).flatten(0, 1).float()


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets = nn.Conv2d(1, 2 * 9, 3, padding=1)
        self.weight = nn.Parameter(torch.randn(CHANNELS, 1, 3, 3) / 3)
        self.score = nn.Linear(CHANNELS * BINS * BINS, 1)

    def forward(self, images, regions):
        features = ops.deform_conv2d(images, self.offsets(images), self.weight, padding=1).relu()
        return self.score(ops.roi_align(features, regions, BINS, aligned=True).flatten(1)).squeeze(
            1
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    head = Head().to(DEVICE)
    optimizer = torch.optim.Adam(head.parameters(), lr=0.01)
    with readback.strict():
        for _ in range(steps):
            images, corners = scenes(4)
            shifts = (torch.randn(4, int(torch.randint(20, 40, ())), 2) * 4).to(DEVICE)
            is_object = shifts.abs().amax(2).flatten() < 3
            scores = head(images, regions_at(corners[:, None] + shifts))
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(scores, is_object.float()).backward()
            optimizer.step()

        grid = torch.cartesian_prod(*[torch.arange(0, SIZE - SIDE, 2, device=DEVICE)] * 2)
        regions, found = regions_at(grid[None]), 0
        for image, corner in zip(*scenes(20), strict=True):
            scores = head(image[None], regions).detach()
            kept = ops.nms(regions[:, 1:], scores, 0.2)
            objects = grid[kept[scores[kept] > 0]]
            found += len(objects) == 1 and (objects - corner).abs().max().item() <= 3
    print(f"images with one box, on the square: {found / 20:.2f}")


if __name__ == "__main__":
    main()
