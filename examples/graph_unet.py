"""Trains PyG's GraphUNet to find planted communities, with host fallbacks forbidden.

Each pooling step squares the adjacency matrix in CSR layout. Needs torch-geometric.
"""

import argparse
import warnings

import torch
from torch_geometric.nn import GraphUNet

from torch_custom import readback

DEVICE, COMMUNITIES, FEATURES = "custom", 4, 16


def planted_graph(nodes):
    """Features are too noisy to tell a node's community, but most of its neighbours share that."""
    labels = torch.arange(nodes) % COMMUNITIES
    sources = torch.arange(nodes).repeat(4)
    steps = torch.randint(nodes // COMMUNITIES, sources.shape) * COMMUNITIES
    targets = (sources + steps + (torch.rand(sources.shape) < 0.05)) % nodes
    edges = torch.stack([torch.cat([sources, targets]), torch.cat([targets, sources])])
    features = torch.randn(nodes, FEATURES) + torch.eye(FEATURES)[labels]
    return features.to(DEVICE), edges.to(DEVICE), labels.to(DEVICE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    warnings.filterwarnings("ignore", "Sparse")
    torch.manual_seed(0)
    model = GraphUNet(FEATURES, 32, COMMUNITIES, depth=2).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with readback.strict():
        for _ in range(steps):
            features, edges, labels = planted_graph(COMMUNITIES * int(torch.randint(50, 100, ())))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(features, edges), labels).backward()
            optimizer.step()
        features, edges, labels = planted_graph(400)
        accuracy = (model(features, edges).argmax(1) == labels).float().mean().item()
    print(f"accuracy on a new graph: {accuracy:.2f}")


if __name__ == "__main__":
    main()
