"""Transformers that see all their tokens at once: BERT, ViT, and GPT-2 without a cache."""

from npusim.frontends.networks.classifiers import CLASSES
from npusim.frontends.networks.layers import Layers
from npusim.ir import Value
from npusim.ops.idioms import reshaped, sliced
from npusim.ops.layout import broadcast

_HEAD_SIZE, _PATCH = 64, 16


def _attention(n: Layers, x: Value, packed: bool, causal: bool = False) -> Value:
    """`packed` makes queries, keys and values in one product."""
    b, (batch, tokens, width) = n.b, x.shape
    parts = n.split(n.linear(x, 3 * width), 3, 2) if packed else [n.linear(x, width) for _ in "qkv"]
    heads = (b.reshape(part, shape=(batch, tokens, width // _HEAD_SIZE, _HEAD_SIZE)) for part in parts)
    mixed = b.attention(
        *(b.transpose(part, perm=(0, 2, 1, 3)) for part in heads), scale=_HEAD_SIZE**-0.5, causal=causal
    )
    return n.linear(b.reshape(b.transpose(mixed, perm=(0, 2, 1, 3)), shape=x.shape), width)


def _feed_forward(n: Layers, x: Value) -> Value:
    return n.linear(n.linear(x, 4 * x.shape[-1], "gelu"), x.shape[-1])


def bert_block(n: Layers, x: Value) -> Value:
    x = n.layer_norm(n.b.add(_attention(n, x, packed=False), x))
    return n.layer_norm(n.b.add(_feed_forward(n, x), x))


def bert(n: Layers, ids: Value, width: int, depth: int, vocabulary: int, predicts: bool = False) -> Value:
    """`predicts` adds the head that gives every token's logits."""
    x = n.b.gather(n.weights(vocabulary, width), ids)
    for _ in ("token types", "positions"):
        x = n.b.add(x, n.weights(1, *x.shape[1:]))
    x = n.layer_norm(x)
    for _ in range(depth):
        x = bert_block(n, x)
    return n.linear(n.layer_norm(n.linear(x, width, "gelu")), vocabulary) if predicts else x


def vit(n: Layers, image: Value, width: int, depth: int) -> Value:
    b, patches = n.b, n.conv(image, width, _PATCH, _PATCH, pad=0)
    batch, _, rows, columns = patches.shape
    tokens = b.transpose(b.reshape(patches, shape=(batch, width, rows * columns)), perm=(0, 2, 1))
    x = n.concat(broadcast(b, n.weights(1, 1, width), (batch, 1, width)), tokens)
    x = b.add(x, n.weights(1, *x.shape[1:]))
    return n.linear(reshaped(b, sliced(b, _pre_norm(n, x, depth), 1, 0, 1), (batch, width)), CLASSES)


def gpt2(n: Layers, ids: Value, width: int, depth: int, vocabulary: int) -> Value:
    embedding = n.weights(vocabulary, width)
    x = n.b.add(n.b.gather(embedding, ids), n.weights(1, ids.shape[1], width))
    return n.b.matmul(_pre_norm(n, x, depth, causal=True), embedding, transpose_b=True)


def _pre_norm(n: Layers, x: Value, depth: int, causal: bool = False) -> Value:
    for _ in range(depth):
        x = n.b.add(_attention(n, n.layer_norm(x), packed=True, causal=causal), x)
        x = n.b.add(x, _feed_forward(n, n.layer_norm(x)))
    return n.layer_norm(x)
