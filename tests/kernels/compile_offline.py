"""Compiles, for a chip that need not be there, every kernel that training launches at several widths.

It runs as a script because a process that has Triton's interpreter on cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.systems.ours import network
from benchmarks.workloads import WORKLOADS
from snn import Model, compile
from snn.kernels.gpu import launch, matmul, sweep
from tests.kernels.programs import fill, layer


def main(capability, shared_bytes):
    found = {}

    def compile_only(kernel, programs, *args):
        if kernel not in found:
            compiled = kernel.compile(args, GPUTarget("cuda", capability, 32))
            with tempfile.NamedTemporaryFile() as file:
                file.write(compiled.asm["cubin"])
                file.flush()
                usage = subprocess.check_output(
                    [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
                )
            stack = int(re.search(r"STACK:(\d+)", usage).group(1))
            found[kernel] = {"name": compiled.name, "shared": compiled.metadata.shared, "stack": stack}
            found[kernel] |= {"tensor_cores": "mma" in compiled.asm["ptx"], "tf32": "tf32" in compiled.asm["ptx"]}

    launch.Kernel.__call__, launch.Kernel.capacity = compile_only, lambda *_: 1000
    sweep.shared_bytes = matmul.shared_bytes = lambda device: shared_bytes
    sys.modules["snn.kernels.scan"]._obstacle = lambda *_: None
    for size in (10, 256, 512, 1024, 2048):
        fill(layer(70, size, delay=1), 2, 2).to("cpu").run("triton").recorded["a.s"].sum().backward()
    ping = Model(compile(network(WORKLOADS["ping"])[0]), backend="triton")
    ping({"x": torch.zeros(2, 2, 784)}).outputs["logits"].sum().backward()
    print(json.dumps(list(found.values())))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
