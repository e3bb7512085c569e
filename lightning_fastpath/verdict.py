"""The sentences that open a report, and those that close it."""

from collections.abc import Collection

from lightning_fastpath.records import Summary

_LIMITS = {
    "data": "the data loader",
    "device": "the device's kernels",
    "host": "the host: its Python, or its waits for the device",
    "cpu": "the CPU's kernels and Python",
}
_BY_REWRITE = {  # the option that does without each one that rounds differently
    "channels_last": "channels_last=False",
    "group_norm": "group_norm=False",
    "group_norm_silu": "group_norm=False",
    "fused_optimizer": "optimizer=False",
}
_WITHOUT_OPTION = ("unplanned_attention", "grouped_matmul")


def opening(summary: Summary) -> list[str]:
    lines, paid_off = [], summary.paid_off_at_step
    if summary.speed_up and summary.eager_step_ms:
        times = f"{summary.eager_step_ms / summary.speed_up:.1f} ms against {summary.eager_step_ms:.1f}"
        lines.append(f"{summary.speed_up:.2f}x eager: a step took {times} when both were timed.")
    elif summary.step_ms:
        lines.append(f"A step takes {summary.step_ms:.1f} ms. It has not been compared with eager.")
    if (saved := summary.saved_s) is not None:
        later = f" It would be ahead from step {paid_off}." if saved < 0 and paid_off else ""
        amount = f"{'saved' if saved >= 0 else 'lost'} {abs(saved):.1f} s"
        lines.append(f"It has {amount} in {summary.steps} steps, warm-up included.{later}")
    if summary.accelerated_share is not None:
        lines.append(f"The regions that run fast take about {summary.accelerated_share:.0%} of eager's step.")
    return lines + ([f"What limits the step now is {_LIMITS[summary.limited_by]}."] if summary.limited_by else [])


def agreement(difference: float, is_compiled: bool, applied: Collection[str]) -> str:
    sentence = f"outputs and gradients are within {difference:.1e} of eager's"
    sentence += ", and the fused optimizer rounds differently too" * ("fused_optimizer" in applied)
    options = [*['backend="eager"'] * is_compiled, *(option for name, option in _BY_REWRITE.items() if name in applied)]
    if any(name in applied for name in _WITHOUT_OPTION):
        options = ["enabled=False"]
    return f"{sentence}. For eager's bits, set {', '.join(dict.fromkeys(options))}" if options else sentence
