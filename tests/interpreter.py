"""Adjustments to Triton's interpreter, which runs the kernels where there is no GPU."""

from dataclasses import replace


def keep_conditions_boolean():
    """It spreads a comparison of two scalars over a tile as integers, which Triton 3.9 then refuses as a mask."""
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def create_splat(self, kind, scalar):
        return splat(self, kind, TensorHandle(scalar.data, int1) if scalar.data.dtype == bool else scalar)

    InterpreterBuilder.create_splat = create_splat


def speed_up():
    """Halves its time, by leaving out work that has no effect."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once_for_each_module(function):
        """It would redirect the whole language anew at each call from one kernel function to another."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once_for_each_module, launch_afresh
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # only its debug mode looks at the result
