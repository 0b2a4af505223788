"""Makes Triton's interpreter a few times faster, without changing what it computes."""

import dataclasses


def speed_up():
    from triton.runtime import interpreter

    # These checks only report with debugging on, but they are always computed.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Each call of a device function patches the whole language again. Once a launch for each module is enough.
    patched, call, run = set(), interpreter.InterpretedFunction.__call__, interpreter.InterpretedFunction.run

    def launch(self, *args, **kwargs):
        patched.clear()
        return run(self, *args, **kwargs)

    def device_call(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    interpreter.InterpretedFunction.run, interpreter.InterpretedFunction.__call__ = launch, device_call
