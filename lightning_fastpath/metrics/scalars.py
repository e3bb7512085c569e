"""A step's throughput, under the names that are logged."""

from lightning_fastpath.metrics.timing import StepTime


def scalars_of(
    time: StepTime, replicas: int, memory_gib: float | None, peak_tflops: float | None = None
) -> dict[str, float]:
    per_second = 1e3 / time.milliseconds if time.milliseconds > 0 else None
    values = {
        "fastpath/step_time_ms": time.milliseconds,
        "fastpath/data_wait_ms": time.data_wait_milliseconds,
        "fastpath/samples_per_sec": per_second and time.samples and time.samples * replicas * per_second,
        "fastpath/tokens_per_sec": per_second and time.tokens and time.tokens * replicas * per_second,
        "fastpath/mfu": per_second and time.flops and peak_tflops and time.flops * per_second / (peak_tflops * 1e12),
        "fastpath/peak_memory_gib": memory_gib,
    }
    return {name: value for name, value in values.items() if value is not None}
