"""Networks that between them use parameters in every way, and their gradients by plain autograd."""

import warnings

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def tokens(count):
    return torch.randint(12, (count, 5), generator=torch.Generator().manual_seed(0))


def perceptron(*sizes, seed=0):
    torch.manual_seed(seed)
    layers = [[nn.Linear(*sizes[i : i + 2]), nn.Tanh()] for i in range(len(sizes) - 1)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


def jacobian(module, rows):
    """(n, c, P), one backward pass an entry."""
    leaves = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def gradient(output):
        slopes = torch.autograd.grad(output, leaves, retain_graph=True, materialize_grads=True)
        return torch.cat([slope.to_dense().flatten() for slope in slopes])

    outputs = (module(row.clone()).flatten() for row in rows.split(1))
    return torch.stack([torch.stack([*map(gradient, row)]) for row in outputs]).double()


class Wired(nn.Module):
    """Named parts, and a function that uses them."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def convolutional():
    network = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.ReLU(True)),
        *(nn.Conv2d(4, 4, 3, stride=2, groups=2), nn.GroupNorm(2, 4), nn.Dropout(), nn.Flatten()),
        nn.Linear(16, 3),
    )
    network(normal(9, 2, 6, 6))  # moves the running statistics
    return network, normal(7, 2, 6, 6)


def tied_embedding():
    words, head = nn.Embedding(12, 6, padding_idx=3), nn.Linear(6, 12)
    head.weight = words.weight
    parts = {"words": words, "norm": nn.LayerNorm(6), "head": head}
    return Wired(lambda m, x: m.head(m.norm(m.words(x)).mean(1)), **parts), tokens(7)


def sparse_bag():
    parts = {"bag": nn.EmbeddingBag(12, 6, sparse=True), "head": nn.Linear(6, 1)}
    return Wired(lambda m, x: m.head(m.bag(x).tanh()), **parts), tokens(7)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16)  # which takes the sequence axis first
    parts = {"layer": layer, "head": nn.Linear(8, 2)}
    return Wired(lambda m, x: m.head(m.layer(x.transpose(0, 1))[0]), **parts), normal(7, 4, 8)


def recurrent():
    parts = {"cell": nn.LSTM(3, 5, 2, batch_first=True, dropout=0.5), "head": nn.Linear(5, 1)}
    return Wired(lambda m, x: m.head(m.cell(x)[0][:, -1]), **parts), normal(7, 4, 3)


def recurrent_kinds():
    def function(m, x):
        both_ways, (hidden, cell) = m.projected(x.transpose(0, 1))
        steps = m.relu(m.tanh(m.gru(both_ways)[0])[0])[1]
        return steps[0] + hidden.sum((0, 2))[:, None] + cell[1, :, :2]

    parts = {
        "projected": nn.LSTM(3, 4, bidirectional=True, proj_size=2),
        "gru": nn.GRU(4, 3, 2, bidirectional=True),
        "tanh": nn.RNN(6, 3, bias=False),
        "relu": nn.RNN(3, 2, nonlinearity="relu"),
    }
    with warnings.catch_warnings(action="ignore"):  # torch says once that oneDNN cannot project
        parts["projected"](normal(1, 3))
    return Wired(function, **parts), normal(7, 4, 3)


def convolution_kinds():
    def function(m, x):
        frames = m.volume(x).tanh().flatten(0, 1)[:, :, None, :, 0]
        lines = m.frame(frames.flatten(2).unflatten(2, (2, 2))).tanh().view(len(x), 3, -1)
        return functional.conv1d(m.line(lines), m.bare, padding="valid", stride=[3]).flatten(1)

    parts = {
        "volume": nn.Conv3d(1, 3, (2, 1, 3), stride=(2, 1, 1), padding=(1, 0, 0)),
        "frame": nn.Conv2d(2, 2, (1, 2), padding=(0, 2), dilation=(1, 3)),
        "line": nn.Conv1d(3, 2, 3, padding="same", dilation=2, bias=False),
    }
    return Wired(function, bare=nn.Parameter(normal(1, 2, 7)), **parts), normal(7, 1, 3, 4, 3)


def reused_and_bare():
    def function(m, x):
        hidden = m.twice(m.twice(x.mul_(2)).relu_()) * m.log_scale.exp()
        return (functional.linear(hidden, m.leaky).tanh() @ m.leaky).sum(1).squeeze()

    bare = {"log_scale": (), "leaky": (3, 4), "unused": (2, 2)}
    parts = {name: nn.Parameter(normal(*shape)) for name, shape in bare.items()}
    return Wired(function, twice=nn.Linear(4, 4), **parts), normal(7, 4)


def aliased():
    layer = nn.Linear(4, 4)
    parts = {"layer": layer, "aliases": [layer.bias]}
    return Wired(lambda m, x: m.layer(x).tanh() @ m.aliases[0], **parts), normal(7, 4)


def branching():
    def function(m, x):
        return torch.stack([m.left(row) if row[0] > 0 else m.right(row) for row in x])

    return Wired(function, left=nn.Linear(4, 2), right=nn.Linear(4, 2)), normal(7, 4)


def checkpointed():
    parts = {"body": perceptron(4, 5, 2)}
    return Wired(lambda m, x: checkpoint(m.body, x, use_reentrant=False), **parts), normal(7, 4)


def partly_frozen():
    network = perceptron(4, 6, 6, 2)
    network[0].requires_grad_(False)
    nn.utils.parametrizations.weight_norm(network[2])
    return network, normal(7, 4)


def bias_free():
    layers = nn.Linear(4, 8, bias=False), nn.ReLU(True), nn.Linear(8, 2, bias=False)
    return nn.Sequential(*layers), normal(7, 4)


def positional():
    def function(m, x):
        places = torch.arange(x.shape[1], device=x.device)
        padding = (x == 11) & (places > 0)
        vectors = m.encoder(m.words(x) + m.places(places), src_key_padding_mask=padding)
        return m.head(vectors[:, 0])

    parts = {
        "words": nn.Embedding(12, 8, padding_idx=-1),
        "places": nn.Embedding(5, 8),
        "encoder": nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1),
    }
    return Wired(function, head=nn.Linear(8, 2), **parts), tokens(7)


ZOO = [
    *(convolutional, tied_embedding, sparse_bag, transformer, recurrent),
    *(reused_and_bare, aliased, branching, checkpointed, partly_frozen, bias_free, positional),
    *(recurrent_kinds, convolution_kinds),
]
