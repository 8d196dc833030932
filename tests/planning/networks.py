"""Functions to plan, with the Specs of their arguments."""

import itertools

import numpy as np

import mpicoll as mc


def specs(*shapes):
    return [mc.Spec(shape) for shape in shapes]


def two_layers(x, first, second):
    return np.maximum(x @ first, 0) @ second


def loss(layers, x, y):
    for weights, bias in layers[:-1]:
        x = np.tanh(x @ weights + bias)
    return ((x @ layers[-1][0] + layers[-1][1] - y) ** 2).mean()


def training_step(layers, x, y):
    value, grads = mc.value_and_grad(loss)(layers, x, y)
    return [(w - 0.1 * dw, b - 0.1 * db) for (w, b), (dw, db) in zip(layers, grads, strict=True)], value


def perceptron(batch, widths):
    layers = [tuple(specs((m, n), (n,))) for m, n in itertools.pairwise(widths)]
    return layers, *specs((batch, widths[0]), (batch, widths[-1]))


def attention_loss(blocks, x):
    for block in blocks:
        normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        q, k, v = (np.einsum("bsd,dhe->bhse", normal, block[name]) for name in "qkv")
        scores = np.exp(q @ k.swapaxes(-1, -2) / 8)
        x = x + np.einsum("bhse,hed->bsd", scores / scores.sum(-1, keepdims=True) @ v, block["out"])
        x = x + np.maximum(x @ block["up"], 0) @ block["down"]
    return (x**2).mean()


def transformer(blocks, batch, length, width, heads):
    shapes = dict.fromkeys("qkv", (width, heads, width // heads))
    shapes |= {"out": (heads, width // heads, width), "up": (width, 4 * width), "down": (4 * width, width)}
    return [{name: mc.Spec(shape) for name, shape in shapes.items()}] * blocks, mc.Spec((batch, length, width))
