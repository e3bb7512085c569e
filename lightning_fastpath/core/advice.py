"""The kinds of fallback that ``docs/troubleshooting.md`` explains, each with its reasons and a fix."""

from typing import NamedTuple

from lightning_fastpath.core.reasons import Code, Reason


class Advice(NamedTuple):
    code: str  # a heading of that page
    fix: str  # {path} stands for the region's
    reasons: str  # their names


_EXCLUDE = "exclude=[{path!r}]"

KINDS = (
    Advice(
        "side-effect",
        "Move that line into training_step or a callback",
        "CHANGES_STATE CHANGES_ARGUMENT CALLS_OUTSIDE USES_ITERATOR WRITES_TENSOR BACKWARD_SIDE_EFFECT "
        "RUN_CHANGED_STATE",
    ),
    Advice("in-place", "Write `x = x + y` for `x += y`, or begin with `x = x.clone()`", "WRITES_ARGUMENT"),
    Advice(
        "weights",
        "Keep each weight in the module that uses it, and change weights in on_train_batch_end",
        "WRITES_PARAMETER LOOSE_PARAMETER DERIVED_TENSOR FOREIGN_PARAMETER READS_GRADIENT REPLACED",
    ),
    Advice(
        "own-random",
        "Draw with `torch.rand((), device=x.device)`, from the default generator, and seed outside the step",
        "SYSTEM_RANDOM OWN_GENERATOR RESEEDS",
    ),
    Advice("rnn-dropout", "Stack RNNs of one layer, with nn.Dropout between them", "RNN_DROPOUT"),
    Advice(
        "not-tensors",
        "Give and return tensors, in tuples, lists, dicts or dataclasses. Tokenize in the loader",
        "OPAQUE_ARGUMENT OPAQUE_RESULT TAKES_TEXT NO_TENSOR_RESULT RETURNS_LEAF",
    ),
    Advice(
        "backward-hook",
        "Read gradients in on_after_backward, and remove the hook",
        "MODULE_HOOKS TENSOR_HOOK OUTPUT_HOOK OUTPUT_WATCHED",
    ),
    Advice(
        "other-backward",
        f"FastPath({_EXCLUDE})",
        "INNER_BACKWARD DOUBLE_BACKWARD REPEATED_BACKWARD OTHER_OUTPUTS_USED BACKWARD_STATE_CHANGED",
    ),
    Advice(
        "value-read",
        "Use `torch.where(mask, a, b)` for an `if`, an `.item()` or `x[mask]`",
        "HAS_VARYING_READS VALUES_VARY OTHER_VALUES WAITS_FOR_DEVICE",
    ),
    Advice(
        "changing-sizes",
        "Pad to a few sizes, as `tokenizer(..., pad_to_multiple_of=32)` does, and set `drop_last=True`",
        "SHAPES_SELDOM_RECUR PADDING_WOULD_GAIN TOO_RARE TOO_MANY_KINDS OUT_OF_COMPILES UNVERIFIED_PATH "
        "MISPLACED_NOISE HAS_FIXED_PART SELDOM_REPLAYED",
    ),
    Advice(
        "hidden-state",
        'Keep what it reads on the module, as `self.register_buffer("name", tensor, persistent=False)` does',
        "STALE_GRAPH OTHER_OPERATOR OTHER_ARGUMENTS UNGUARDED_TENSOR FILLS_CACHE LARGE_ARRAY LARGE_CONTAINER "
        "HOST_STATE",
    ),
    Advice(
        "surroundings",
        "Call the module outside that context, or move the context into its forward",
        "IN_SAVED_TENSOR_HOOKS IN_FUNCTION_TRANSFORM IN_TRACER IN_INFERENCE_MODE GLOBAL_HOOKS ON_SIDE_STREAM",
    ),
    Advice(
        "unsupported",
        f"FastPath({_EXCLUDE})",
        "HIGHER_ORDER_OPERATOR SPECIAL_TENSORS SPARSE_GRADIENTS COLLECTIVES DDP_COUNTS_VISITS DDP_DELAYS "
        "DDP_SKIPS_UNUSED OTHER_DEVICE UNSUPPORTED_DEVICE OTHER_ALLOCATOR",
    ),
    Advice("memory", "Use a smaller batch, with `accumulate_grad_batches`", "NO_ROOM_FOR_SHAPES NO_FREE_GRAPH"),
    Advice(
        "mismatch",
        'FastPath(backend="eager")',
        "VALUES_DIFFER SCALE_DIFFERS FORM_DIFFERS MISSING_TENSOR EXTRA_TENSOR OTHER_STRUCTURE OTHER_RANDOM_NUMBERS",
    ),
    Advice(
        "error",
        "FastPath(strict=True) raises it, with its traceback",
        "ERROR ANALYSIS_FAILED REFERENCE_FAILED CALL_FAILED BACKWARD_FAILED LATER_CAPTURE_FAILED SHAPE_WARM_UP_FAILED "
        "NOTHING_TRACED",
    ),
    Advice("worker", "FastPath(wait_for_compiler=True)", "WORKER_CRASHED"),
    Advice("short-run", 'FastPath(backend="inductor") prepares and compiles all the same', "NOT_REPAID"),
    Advice("no-gain", f"FastPath({_EXCLUDE}) saves its warm-up", "NO_GAIN"),
)
_BY_CODE = {Code[name]: kind for kind in KINDS for name in kind.reasons.split()}


def advice_for(reason: Reason) -> Advice | None:
    """None for what is no fallback, such as a graph that a CPU cannot have."""
    return _BY_CODE.get(reason.root.code)
