"""A card's forms of paged attention and of the small steps in `blocks.py`. Importing this file needs Triton.

They read every length from the device, so a pass that uses them can be captured as a CUDA graph.
"""

# Triton reads these functions as source, in a language of its own whose values have no Python types.
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

_SMALLEST_DOT = 16
# Of one block of keys. With its values and a second stage, that fits the shared memory of every card.
_KEY_BLOCK_BYTES = 16384
_BLOCK = 1024


def attend(q, table, kv_heads, scoring, inputs, tile):
    tokens, heads, key_width = q.shape
    value_width = table.shape[1] // kv_heads - key_width
    group = heads // kv_heads
    output = q.new_empty(tokens, heads, value_width)
    if q.stride(2) != 1:
        q = q.contiguous()
    block_key = _block(key_width)
    with torch.cuda.device_of(q):
        _attend[(len(inputs.tiles) - 1, kv_heads)](
            q,
            table,
            output,
            scoring.sinks,
            inputs.tiles,
            inputs.positions,
            inputs.starts,
            inputs.pages,
            q.stride(0),
            q.stride(1),
            scoring.scale,
            KV_HEADS=kv_heads,
            GROUP=group,
            KEY_WIDTH=key_width,
            VALUE_WIDTH=value_width,
            WINDOW=scoring.window or 0,
            SOFTCAP=float(scoring.softcap or 0),
            BLOCK_GROUP=next_power_of_2(group),
            BLOCK_QUERIES=_block(tile * next_power_of_2(group)),
            BLOCK_KEYS=min(_block(_KEY_BLOCK_BYTES // (block_key * q.element_size())), 64),
            BLOCK_KEY=block_key,
            BLOCK_VALUE=_block(value_width),
            num_warps=8 if tile > 1 else 4,
            num_stages=2,
        )
    return output


def _block(least):
    return max(next_power_of_2(least), _SMALLEST_DOT)


# The indices are views at any offset. Triton would compile a kernel for each way in which they are aligned.
@triton.jit(do_not_specialize_on_alignment=["tiles", "positions", "starts", "pages"])
def _attend(
    q,
    table,
    output,
    sinks,
    tiles,
    positions,
    starts,
    pages,
    q_stride_token,
    q_stride_head,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
):
    """A few neighbouring tokens of one sequence, in all the heads that share one head of keys."""
    kv_head = tl.program_id(1)
    first = tl.load(tiles + tl.program_id(0))
    count = (tl.load(tiles + tl.program_id(0) + 1) - first).to(tl.int32)
    position = tl.load(positions + first).to(tl.int32)
    pages += tl.load(starts + first)

    token = tl.arange(0, BLOCK_QUERIES) // BLOCK_GROUP
    member = tl.arange(0, BLOCK_QUERIES) % BLOCK_GROUP
    head = kv_head * GROUP + member
    is_query = (token < count) & (member < GROUP)
    key_column = tl.arange(0, BLOCK_KEY)[None, :]
    value_column = tl.arange(0, BLOCK_VALUE)[None, :]
    q += ((first + token) * q_stride_token + head * q_stride_head)[:, None]
    query = tl.load(q + key_column, is_query[:, None] & (key_column < KEY_WIDTH), 0.0)

    # Finite, so that a block which a query cannot see gives it no NaN.
    highest = tl.full((BLOCK_QUERIES,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)
    if sinks is not None:
        highest = tl.load(sinks + head, is_query, 0.0).to(tl.float32)
        total += 1.0
    result = tl.zeros((BLOCK_QUERIES, BLOCK_VALUE), tl.float32)
    oldest = 0
    if WINDOW > 0:
        oldest = tl.maximum(position - WINDOW + 1, 0)
    for start in range(oldest, position + count, BLOCK_KEYS):
        place = start + tl.arange(0, BLOCK_KEYS)
        is_key = place < position + count
        row = table + tl.load(pages + place, is_key, 0)[:, None] * (KV_HEADS * (KEY_WIDTH + VALUE_WIDTH))
        keys = tl.load(row + kv_head * KEY_WIDTH + key_column, is_key[:, None] & (key_column < KEY_WIDTH), 0.0)
        value_start = KV_HEADS * KEY_WIDTH + kv_head * VALUE_WIDTH
        values = tl.load(row + value_start + value_column, is_key[:, None] & (value_column < VALUE_WIDTH), 0.0)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * _tanh(scores / SOFTCAP)
        distance = (position + token)[:, None] - place[None, :]
        is_seen = distance >= 0
        if WINDOW > 0:
            is_seen = is_seen & (distance < WINDOW)
        scores = tl.where(is_seen, scores, float("-inf"))

        now_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp(scores - now_highest[:, None])
        fading = tl.exp(highest - now_highest)
        total = total * fading + tl.sum(weights, 1)
        result = tl.dot(weights.to(values.dtype), values, result * fading[:, None], input_precision="ieee")
        highest = now_highest

    output += (((first + token) * (KV_HEADS * GROUP) + head) * VALUE_WIDTH)[:, None]
    result = (result / total[:, None]).to(output.dtype.element_ty)
    tl.store(output + value_column, result, is_query[:, None] & (value_column < VALUE_WIDTH))


@triton.jit
def _tanh(x):
    return 2 / (1 + tl.exp(-2 * x)) - 1


def add_norm(residual, update, norm):
    update = None if update is None else update.contiguous()
    normed = torch.empty_like(residual)
    block = next_power_of_2(residual.shape[1])
    _add_norm[(len(residual),)](
        residual, update, norm.weight, normed, norm.epsilon, WIDTH=residual.shape[1], BLOCK=block, num_warps=8
    )
    return normed


@triton.jit
def _add_norm(residual, update, weight, normed, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    is_inside = column < WIDTH
    place = tl.program_id(0) * WIDTH + column
    x = tl.load(residual + place, is_inside, 0.0)
    if update is not None:
        x += tl.load(update + place, is_inside, 0.0)
        tl.store(residual + place, x, is_inside)
    x = x.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon) * tl.load(weight + column, is_inside, 0.0).to(tl.float32)
    tl.store(normed + place, x.to(normed.dtype.element_ty), is_inside)


def rotate_and_store(qkv, heads, norm, cos, sin, table, writes):
    width = cos.shape[-1]
    kv_heads = table.shape[1] // (2 * width)
    q = qkv.new_empty(len(qkv), heads, width)
    _rotate_and_store[(len(qkv), heads + 2 * kv_heads)](
        qkv.contiguous(),
        norm.weight if norm else None,
        cos,
        sin,
        q,
        table,
        writes,
        norm.epsilon if norm else 0.0,
        HEADS=heads,
        KV_HEADS=kv_heads,
        WIDTH=width,
        BLOCK=next_power_of_2(width),
        num_warps=1,
    )
    return q


@triton.jit(do_not_specialize_on_alignment=["writes"])
def _rotate_and_store(
    qkv,
    weight,
    cos,
    sin,
    q,
    table,
    writes,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One head of one token: a query, a key or a value."""
    token = tl.program_id(0)
    head = tl.program_id(1)
    column = tl.arange(0, BLOCK)
    is_inside = column < WIDTH
    qkv += (token * (HEADS + 2 * KV_HEADS) + head) * WIDTH
    x = tl.load(qkv + column, is_inside, 0.0).to(tl.float32)
    if head < HEADS + KV_HEADS:
        opposite = (column + WIDTH // 2) % WIDTH
        swapped = tl.load(qkv + opposite, is_inside, 0.0).to(tl.float32)
        if weight is not None:
            inverse_rms = tl.rsqrt(tl.sum(x * x, 0) / WIDTH + epsilon)
            x *= inverse_rms * tl.load(weight + head * WIDTH + column, is_inside, 0.0).to(tl.float32)
            swapped *= inverse_rms * tl.load(weight + head * WIDTH + opposite, is_inside, 0.0).to(tl.float32)
        x *= tl.load(cos + token * WIDTH + column, is_inside, 0.0).to(tl.float32)
        x += swapped * tl.load(sin + token * WIDTH + column, is_inside, 0.0).to(tl.float32)
    if head < HEADS:
        tl.store(q + (token * HEADS + head) * WIDTH + column, x.to(q.dtype.element_ty), is_inside)
    else:
        row = table + tl.load(writes + token) * (2 * KV_HEADS * WIDTH)
        tl.store(row + (head - HEADS) * WIDTH + column, x.to(table.dtype.element_ty), is_inside)


def gated(gate_up):
    width = gate_up.shape[1] // 2
    hidden = gate_up.new_empty(len(gate_up), width)
    _gated[(len(gate_up), cdiv(width, _BLOCK))](gate_up.contiguous(), hidden, WIDTH=width, BLOCK=_BLOCK)
    return hidden


@triton.jit
def _gated(gate_up, hidden, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_inside = column < WIDTH
    gate = tl.load(gate_up + 2 * token * WIDTH + column, is_inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * WIDTH + column, is_inside, 0.0).to(tl.float32)
    tl.store(hidden + token * WIDTH + column, (gate / (1 + tl.exp(-gate)) * up).to(hidden.dtype.element_ty), is_inside)
