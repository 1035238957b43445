"""Ordinary, device-agnostic PyTorch programs used to judge a device backend.

Each ``work_<name>(dev)`` builds its model and inputs on the CPU from a fixed
seed, moves them to ``dev`` and returns ``step``. ``step()`` does one unit of
work and returns a tuple of tensors on ``dev``. Compare the first call with the
CPU's first call and time the later ones.
"""

import random
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

TEXT = (
    "The harbour town woke slowly in winter. Fishing boats left before dawn, and the "
    "bakery on the corner lit its ovens while the streets were still dark. By eight the "
    "children were walking to school along the sea wall, counting the gulls and arguing "
    "about the weather. The ferry arrived at noon with letters, oranges and spare parts "
    "for the old crane. Nobody could remember who had built the lighthouse, but everyone "
    "agreed that it needed paint. In the afternoon the librarian repaired maps, the doctor "
    "made her rounds by bicycle, and the mayor wrote another letter about the bridge. When "
    "evening came the boats returned one by one, low in the water, and the market filled "
    "with voices until the last crate had been weighed and sold."
)


class Mode(NamedTuple):
    """How a program runs. `fuse` wraps the functions that a user would hand to torch.compile."""

    fuse: Callable
    generation: dict  # further arguments of `generate`


EAGER = Mode(lambda function: function, {})


def _snapshot(*tensors):
    """Copy tensors so that later steps do not change what was returned."""
    return tuple(t.detach().clone() for t in tensors)


def work_gpt2_generate(dev, mode=EAGER):
    """GPT-2 greedy generation of 32 tokens with a KV cache: token ids, first and last logits."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "openai-community/gpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(dev).eval()
    prompt = "The harbour town woke slowly in winter, and the first thing the baker did was"
    inputs = tokenizer(prompt, return_tensors="pt").to(dev)

    def step():
        out = model.generate(
            **inputs,
            do_sample=False,
            use_cache=True,
            min_new_tokens=32,
            max_new_tokens=32,
            pad_token_id=tokenizer.eos_token_id,
            return_dict_in_generate=True,
            output_logits=True,
            **mode.generation,
        )
        return out.sequences, out.logits[0], out.logits[-1]

    return step


def work_gpt2_train(dev, mode=EAGER):
    """DistilGPT-2 AdamW step with gradient clipping: loss, gradient norm, gradients, a weight."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    )
    model.to(dev).train()
    ids = tokenizer(TEXT, return_tensors="pt").input_ids[0, :128].view(2, 64).to(dev)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01)
    body, update = model.transformer, mode.fuse(optimizer.step)
    loss_of = mode.fuse(lambda: model(input_ids=ids, labels=ids, use_cache=False).loss)

    def step():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        update()
        return _snapshot(
            loss,
            norm,
            body.wte.weight.grad[:512],
            body.h[0].attn.c_attn.weight.grad,
            body.h[-1].mlp.c_proj.weight.grad,
            body.h[0].ln_1.weight,
        )

    return step


def work_minilm_embed(dev, mode=EAGER):
    """MiniLM embeddings of 32 padded sentences with mean pooling: embeddings, similarities."""
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name, dtype=torch.float32).to(dev).eval()
    rng, words = random.Random(0), TEXT.split()
    sentences = [" ".join(words[2 * i : 2 * i + rng.randint(5, 60)]) for i in range(32)]
    batch = tokenizer(sentences, padding=True, return_tensors="pt").to(dev)

    @torch.inference_mode()
    @mode.fuse
    def step():
        hidden = model(**batch).last_hidden_state
        mask = batch["attention_mask"].unsqueeze(-1).float()
        pooled = (hidden * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
        embeddings = F.normalize(pooled, dim=1)
        return embeddings, embeddings @ embeddings.T

    return step


def work_resnet50_infer(dev, mode=EAGER):
    """ResNet-50 on 8 synthetic 224x224 images: logits and top-1 classes."""
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", dtype=torch.float32
    )
    model.to(dev).eval()
    torch.manual_seed(0)
    images = F.interpolate(torch.randn(8, 3, 14, 14), size=224, mode="bilinear").to(dev)

    @torch.no_grad()
    @mode.fuse
    def step():
        logits = model(pixel_values=images).logits
        return logits, logits.argmax(-1)

    return step


class SageLayer(nn.Module):
    """GraphSAGE layer with mean or max aggregation of the neighbours."""

    def __init__(self, n_in, n_out, aggregate):
        super().__init__()
        self.root = nn.Linear(n_in, n_out)
        self.neighbours = nn.Linear(n_in, n_out, bias=False)
        self.aggregate = aggregate

    def forward(self, x, src, dst):
        messages = x[src]
        pooled = torch.zeros_like(x)
        if self.aggregate == "mean":
            degree = torch.bincount(dst, minlength=len(x)).clamp(min=1)
            pooled = pooled.index_add_(0, dst, messages) / degree.unsqueeze(1)
        else:
            index = dst.unsqueeze(1).expand_as(messages)
            pooled = pooled.scatter_reduce(0, index, messages, "amax", include_self=False)
        return self.root(x) + self.neighbours(pooled)


def work_gnn_train(dev, mode=EAGER):
    """GraphSAGE Adam step on 100k nodes and 1M skewed edges: loss, logits, gradients."""
    torch.manual_seed(0)
    nodes, edges, classes = 100_000, 1_000_000, 16
    layers = nn.ModuleList(
        [SageLayer(32, 32, "max"), SageLayer(32, 64, "mean"), SageLayer(64, classes, "mean")]
    ).to(dev)
    x = torch.randn(nodes, 32).to(dev)
    src = torch.randint(nodes, (edges,)).to(dev)
    # Squaring makes a few hub nodes with thousands of incoming edges.
    dst = torch.randperm(nodes)[(torch.rand(edges).square() * nodes).long()].to(dev)
    labels = torch.randint(classes, (nodes,)).to(dev)
    train_mask = (torch.rand(nodes) < 0.6).to(dev)
    optimizer = torch.optim.Adam(layers.parameters(), lr=1e-2)
    update = mode.fuse(optimizer.step)

    @mode.fuse
    def forward():
        h = x
        for layer in layers[:-1]:
            h = F.relu(layer(h, src, dst))
        return layers[-1](h, src, dst)

    def step():
        optimizer.zero_grad()
        logits = forward()
        loss = F.cross_entropy(logits[train_mask], labels[train_mask])
        loss.backward()
        update()
        return _snapshot(
            loss, logits, layers[0].neighbours.weight.grad, layers[-1].root.weight.grad
        )

    return step


def _mlp(*sizes):
    layers = []
    for n_in, n_out in pairwise(sizes):
        layers += [nn.Linear(n_in, n_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class DLRM(nn.Module):
    """Embedding bags and a dense MLP, joined by pairwise dot products."""

    def __init__(self, table_sizes, dim):
        super().__init__()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(rows, dim, mode="mean" if i % 2 else "sum")
            for i, rows in enumerate(table_sizes)
        )
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.1)
        n = len(table_sizes) + 1
        self.register_buffer("pairs", torch.tril_indices(n, n, -1))
        self.bottom = _mlp(13, 512, 256, dim)
        self.top = _mlp(dim + self.pairs.shape[1], 512, 256, 1)

    def forward(self, dense, bags):
        x = self.bottom(dense)
        features = torch.stack(
            [x] + [table(*bag) for table, bag in zip(self.tables, bags, strict=True)], 1
        )
        dots = torch.bmm(features, features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([x, dots], 1)).squeeze(1)


def work_dlrm_train(dev, mode=EAGER):
    """DLRM Adagrad step with 8 EmbeddingBag tables and batch 4096: loss, logits, gradients."""
    torch.manual_seed(0)
    batch, table_sizes = 4096, [200_000, 100_000, 100_000, 50_000, 10_000, 1_000, 100, 10]
    model = DLRM(table_sizes, 64).to(dev)
    dense = torch.randn(batch, 13).to(dev)
    clicks = (torch.rand(batch) < 0.25).float().to(dev)
    bags = []
    for rows in table_sizes:
        lengths = torch.randint(0, 20, (batch,))  # some bags are empty
        indices = (torch.rand(int(lengths.sum())).square() * rows).long()
        bags.append((indices.to(dev), (lengths.cumsum(0) - lengths).to(dev)))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=1e-2, initial_accumulator_value=1e-6)
    forward, update = mode.fuse(model), mode.fuse(optimizer.step)

    def step():
        optimizer.zero_grad()
        logits = forward(dense, bags)
        loss = F.binary_cross_entropy_with_logits(logits, clicks)
        loss.backward()
        update()
        return _snapshot(
            loss,
            logits,
            model.tables[0].weight.grad[:1024],
            model.tables[-1].weight.grad,
            model.bottom[0].weight.grad,
            model.tables[-1].weight,
        )

    return step


def work_moe_train(dev, mode=EAGER):
    """Small Mixtral (8 experts, top 2) AdamW step: losses, logits, router and expert gradients."""
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    config = MixtralConfig(
        vocab_size=4096,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_local_experts=8,
        num_experts_per_tok=2,
        max_position_embeddings=256,
        output_router_logits=True,
    )
    model = MixtralForCausalLM(config).to(dev).train()
    ids = torch.randint(config.vocab_size, (8, 128)).to(dev)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    block = model.model.layers[0].mlp
    forward, update = mode.fuse(model), mode.fuse(optimizer.step)

    def step():
        optimizer.zero_grad()
        out = forward(input_ids=ids, labels=ids, use_cache=False)
        out.loss.backward()
        update()
        return _snapshot(
            out.loss,
            out.aux_loss,
            out.logits[:, -1],
            block.gate.weight.grad,
            block.experts.gate_up_proj.grad,
            block.experts.down_proj.grad,
        )

    return step
