# mypy: ignore-errors
"""The table has one column for each weight. Its rows: size, first program, then the addresses of the gradient,
the weight, each moment and the step count.
"""

import triton
import triton.language as tl


@triton.jit
def _place(table, owners, count, BLOCK: tl.constexpr):
    """The program's column in the table, its first element, and how many elements lie from there on."""
    column = table + tl.load(owners + tl.program_id(0))
    start = (tl.program_id(0) - tl.load(column + count)) * BLOCK
    return column, start, tl.load(column) - start


@triton.jit
def _pointers(column, count, start, ROW: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):
    base = tl.load(column + (2 + ROW) * count).to(tl.pointer_type(tl.float32))
    if ALIGNED:
        base = tl.multiple_of(base, 16)
    return base + start + tl.arange(0, BLOCK)


@triton.jit
def _inverse(scale):
    return (1.0 / tl.load(scale).to(tl.float64)).to(tl.float32)


@triton.jit
def _is_skipped(found_inf):
    return False if found_inf is None else tl.load(found_inf) != 0


@triton.jit
def _adjusted(pointers, mask, scale, clip, limit):
    """The unscaled and clipped gradient. A store costs a sixth of the update, so only what changes is stored."""
    gradient = tl.load(pointers, mask=mask)
    if scale is not None:
        gradient *= _inverse(scale)
    if clip is not None:
        factor = tl.load(clip)
        gradient *= factor
    if limit is not None:
        is_cut = tl.abs(gradient) > limit  # a NaN stays
        gradient = tl.where(is_cut, tl.where(gradient > 0, limit, -limit), gradient)
    if scale is not None:
        tl.store(pointers, gradient, mask=mask)
    elif clip is not None:
        if factor != 1:
            tl.store(pointers, gradient, mask=mask)
    elif limit is not None:
        if mask is not None:
            is_cut &= mask
        tl.store(pointers, gradient, mask=is_cut)
    return gradient


@triton.jit
def _only_adjust(column, count, start, left, scale, clip, limit, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):
    """Lightning unscales and clips even in a step that the scaler then skips."""
    _adjusted(_pointers(column, count, start, 0, ALIGNED, BLOCK), tl.arange(0, BLOCK) < left, scale, clip, limit)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["partials"])
def gradient_squares(table, owners, count, scale, partials, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):
    """Where a scaler has to know, a partial sum is -2 if its gradients hold a NaN, and -1 if they hold an inf."""
    column, start, left = _place(table, owners, count, BLOCK)
    pointers = _pointers(column, count, start, 0, ALIGNED, BLOCK)
    if left >= BLOCK:  # a mask would split the wide loads
        gradient = tl.load(pointers)
    else:
        gradient = tl.load(pointers, mask=tl.arange(0, BLOCK) < left, other=0.0)
    if scale is None:
        total = tl.sum(gradient * gradient)
    else:
        unscaled = gradient * _inverse(scale)
        is_finite = tl.min((tl.abs(gradient) < float("inf")).to(tl.int32)) == 1
        total = tl.sum(unscaled * unscaled)
        total = tl.where(is_finite, total, tl.where(total == total, -1.0, -2.0))
    tl.store(partials + tl.program_id(0), total)


@triton.jit(do_not_specialize=["count"])
def clip_factor(partials, count, max_norm, found_inf, BLOCK: tl.constexpr):
    """Stores the factor behind the partial sums."""
    total, least = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        values = tl.load(partials + index, mask=index < count, other=0.0)
        total, least = total + values, tl.minimum(least, values)
    norm = tl.sqrt(tl.abs(tl.sum(total)))
    if found_inf is not None:
        worst = tl.min(least)
        tl.store(found_inf, (worst < 0).to(tl.float32))
        norm = tl.where(worst == -2, float("nan"), tl.where(worst == -1, float("inf"), norm))
    if max_norm is not None:
        factor = max_norm / (norm + 1e-6)  # as in clip_grad_norm_
        tl.store(partials + count, tl.where(factor > 1, 1.0, factor))


@triton.jit(do_not_specialize=["count"])
def count_steps(table, count, found_inf, corrections, log_beta1, log_beta2, MOMENTS: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if not _is_skipped(found_inf):
        mask = index < count
        counters = tl.load(table + (4 + MOMENTS) * count + index, mask=mask).to(tl.pointer_type(tl.float32))
        steps = tl.load(counters, mask=mask, other=0.0) + 1
        tl.debug_barrier()  # every thread that holds a counter reads it before one of them writes it
        tl.store(counters, steps, mask=mask)
        steps = steps.to(tl.float64)
        tl.store(corrections + index, 1 / (1 - tl.exp(steps * log_beta1)), mask=mask)
        tl.store(corrections + count + index, tl.sqrt(1 - tl.exp(steps * log_beta2)), mask=mask)


@triton.jit
def _adam(
    column, count, start, mask, scale, clip, limit, step_size, root_correction, numbers,
    MOMENTS: tl.constexpr, MAXIMIZE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    shrink, decay, rest1, beta2, rest2, eps = numbers
    weights = _pointers(column, count, start, 1, ALIGNED, BLOCK)
    firsts = _pointers(column, count, start, 2, ALIGNED, BLOCK)
    seconds = _pointers(column, count, start, 3, ALIGNED, BLOCK)
    weight, first, second = tl.load(weights, mask=mask), tl.load(firsts, mask=mask), tl.load(seconds, mask=mask)
    gradients = _pointers(column, count, start, 0, ALIGNED, BLOCK)
    gradient = _adjusted(gradients, mask, scale, clip, limit)
    gradient = -gradient if MAXIMIZE else gradient
    gradient = tl.where(decay != 0, gradient + decay * weight, gradient)
    first += rest1 * (gradient - first)
    second = beta2 * second + rest2 * gradient * gradient
    tl.store(firsts, first, mask=mask)
    tl.store(seconds, second, mask=mask)
    if MOMENTS == 3:
        largests = _pointers(column, count, start, 4, ALIGNED, BLOCK)
        second = tl.maximum(second, tl.load(largests, mask=mask), propagate_nan=tl.PropagateNan.ALL)
        tl.store(largests, second, mask=mask)
    tl.store(weights, weight * shrink - step_size * first / (tl.sqrt_rn(second) / root_correction + eps), mask=mask)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["clip"])
def adam(
    table, owners, count, scale, clip, limit, found_inf, corrections, rate, shrink, decay, rest1, beta2, rest2, eps,
    MOMENTS: tl.constexpr, MAXIMIZE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    column, start, left = _place(table, owners, count, BLOCK)
    if _is_skipped(found_inf):
        _only_adjust(column, count, start, left, scale, clip, limit, ALIGNED, BLOCK)
    else:
        own = corrections + tl.load(owners + tl.program_id(0))
        step_size, root, numbers = rate * tl.load(own), tl.load(own + count), (shrink, decay, rest1, beta2, rest2, eps)
        if left >= BLOCK:
            _adam(column, count, start, None, scale, clip, limit, step_size, root, numbers,
                  MOMENTS, MAXIMIZE, ALIGNED, BLOCK)  # fmt: skip
        else:
            _adam(column, count, start, tl.arange(0, BLOCK) < left, scale, clip, limit, step_size, root, numbers,
                  MOMENTS, MAXIMIZE, ALIGNED, BLOCK)  # fmt: skip


@triton.jit
def _sgd(
    column, count, start, mask, scale, clip, limit, numbers, NESTEROV: tl.constexpr, STORE_NESTEROV: tl.constexpr,
    MOMENTS: tl.constexpr, MAXIMIZE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rate, decay, momentum, undamped = numbers
    weights = _pointers(column, count, start, 1, ALIGNED, BLOCK)
    weight = tl.load(weights, mask=mask)
    gradients = _pointers(column, count, start, 0, ALIGNED, BLOCK)
    gradient = _adjusted(gradients, mask, scale, clip, limit)
    gradient = -gradient if MAXIMIZE else gradient
    gradient = tl.where(decay != 0, gradient + decay * weight, gradient)
    if MOMENTS == 1:
        buffers = _pointers(column, count, start, 2, ALIGNED, BLOCK)
        buffer = momentum * tl.load(buffers, mask=mask) + undamped * gradient
        tl.store(buffers, buffer, mask=mask)
        gradient = gradient + momentum * buffer if NESTEROV else buffer
        if STORE_NESTEROV:
            tl.store(gradients, gradient, mask=mask)
    tl.store(weights, weight - rate * gradient, mask=mask)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["clip"])
def sgd(
    table, owners, count, scale, clip, limit, found_inf, rate, decay, momentum, undamped,
    NESTEROV: tl.constexpr, STORE_NESTEROV: tl.constexpr,
    MOMENTS: tl.constexpr, MAXIMIZE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    column, start, left = _place(table, owners, count, BLOCK)
    if _is_skipped(found_inf):
        _only_adjust(column, count, start, left, scale, clip, limit, ALIGNED, BLOCK)
    else:
        numbers = (rate, decay, momentum, undamped)
        if left >= BLOCK:
            _sgd(column, count, start, None, scale, clip, limit, numbers,
                 NESTEROV, STORE_NESTEROV, MOMENTS, MAXIMIZE, ALIGNED, BLOCK)  # fmt: skip
        else:
            _sgd(column, count, start, tl.arange(0, BLOCK) < left, scale, clip, limit, numbers,
                 NESTEROV, STORE_NESTEROV, MOMENTS, MAXIMIZE, ALIGNED, BLOCK)  # fmt: skip
