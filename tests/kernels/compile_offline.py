"""Compiles the GPU kernels of random circuits for chips that need not be there, and lists every failure.

It runs as a script because a process that has Triton's interpreter on cannot compile.

Example: python -m tests.kernels.compile_offline --circuits 20 --chips 90
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

import snn
from benchmarks.systems.ours import network
from benchmarks.workloads import WORKLOADS
from snn.kernels import Pool2d, backends
from snn.kernels.gpu import gather, launch, matmul, sweep
from tests.kernels.circuits import SHARED_BYTES, random_circuit, random_sparse_circuit, sparse_circuit
from tests.kernels.delay_programs import delayed_layers, random_delayed_layers
from tests.kernels.plastic_programs import plastic_case
from tests.kernels.programs import fill, layer
from tests.kernels.test_conv import alone
from tests.kernels.test_conv import network as conv_network

SPARSE_KERNELS = {"_push", "_to_floats", "_gather", "_correlate", "_correlate_taps", "_transpose", "_draw", "_advance"}
SPARSE_KERNELS |= {"each_spike", "_take_sums"}


def pretend(capability):
    """Makes each launch compile its kernel for this chip and run nothing. Returns the facts on each, as they come."""
    found, types = {}, {}

    def compile_only(kernel, programs, *args):
        given = [getattr(arg, "dtype", None) or type(arg) for arg in args]
        assert types.setdefault(kernel, given) == given, f"it was compiled for {types[kernel]}, and got {given}"
        if kernel in found:
            return
        compiled = kernel.compile(args, GPUTarget("cuda", capability, 32))
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        ptx = compiled.asm["ptx"]
        facts = {
            "name": compiled.name,
            "shared": compiled.metadata.shared,
            "registers": int(re.search(r"REG:(\d+)", usage).group(1)),
            "spilled": int(re.search(r"STACK:(\d+)", usage).group(1)),
            "tensor_cores": "mma" in ptx,
            "waits": "ld.volatile" in ptx,
            "vector_loads": len(re.findall(r"ld\.global\.v4", ptx)),
            "constants": kernel.constants,
        }
        assert facts["shared"] <= SHARED_BYTES[capability], f"it needs more shared memory than the chip has: {facts}"
        assert "tf32" not in ptx, f"it rounds to TF32: {facts}"
        assert facts["waits"] == ("st.relaxed.gpu" in ptx), f"it waits for weak stores: {facts}"
        assert not re.search(r"\b(atom|red)\.\S*\.b?f(16|32|64)", ptx), f"it adds floats in no fixed order: {facts}"
        found[kernel] = facts

    launch.Kernel.__call__, launch.Kernel.capacity = compile_only, lambda *_: 1000
    sweep.shared_bytes = matmul.shared_bytes = lambda device: SHARED_BYTES[capability]
    backends.obstacle = lambda *_: None
    return found


def train(net):
    model = snn.Model(snn.compile(net), backend="triton")
    inputs = {
        name: torch.zeros(2, 2, declared.shape[-1], dtype=torch.bool if declared.signal_type == "spikes" else None)
        for name, declared in net.inputs.items()
    }
    sum(output.sum() for output in model(inputs).outputs.values()).backward()


def train_case(case):
    sum(x.sum() for x in case.to("cpu").run("triton").recorded.values()).backward()


def tuned_kernels(capability):
    """The facts on the kernels of the shapes that the schemes were tuned on."""
    found = pretend(capability)
    gather.multiprocessors = lambda device: 132  # as on an H100
    for size in (10, 256, 512, 1024, 2048):
        train_case(fill(layer(70, size, delay=1), 2, 2))
    train(network(WORKLOADS["ping"])[0])
    for sizes, batch, fan_out, spread in (((600, 150), 1, 600, 60), ((10_000,), 32, 100, 0)):
        train_case(replace(sparse_circuit(sizes, 2, batch, fan_out=fan_out, spread=spread), history={}))
    for sizes, recurrent in (((140, 256, 20), False), ((140, 256), True)):
        train_case(replace(delayed_layers(sizes, 100, 256, spread=25, recurrent=recurrent), history={}))
    return list(found.values())


def image_kernels(capability):
    """The facts on the kernels of convolutional networks, and of pooling each type of input."""
    found = pretend(capability)
    for operation in ("max", "mean"):
        train_case(conv_network(operation, cycle=operation == "max"))
    pooling = fill(alone(Pool2d((3, 9, 11), 3, "max", 2), copies=2), 2, 2)
    for dtype in (torch.bool, torch.uint8, torch.float32):
        train_case(replace(pooling, inputs={"x": pooling.inputs["x"].to(dtype)}))
    return list(found.values())


def circuit_kernels(capability, seeds):
    """The facts on the kernels of four circuits for each seed, and a line for each seed that failed."""
    found, failures = pretend(capability), []
    for seed in seeds:
        try:
            train(random_circuit(seed))
            train_case(random_sparse_circuit(seed))
            train_case(random_delayed_layers(seed))
            plastic_case(seed, steps=2).run("triton")
        except Exception as error:
            failures.append(f"sm_{capability}, circuit {seed}: {type(error).__name__}: {str(error)[-300:]}")
            print(failures[-1], file=sys.stderr, flush=True)
    return list(found.values()), failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--circuits", type=int, default=200, help="each dense, sparse, delayed and plastic (default: 200)"
    )
    parser.add_argument("--first", type=int, default=0, help="the seed of the first (default: 0)")
    parser.add_argument("--chips", type=int, nargs="+", choices=SHARED_BYTES, default=list(SHARED_BYTES))
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes (default: one a core)")
    parser.add_argument("--tuned", action="store_true", help="print, as JSON, the tuned kernels of the first chip")
    parser.add_argument("--images", action="store_true", help="print, as JSON, those of convolutional networks")
    flags = parser.parse_args()
    if flags.images:
        print(json.dumps(image_kernels(flags.chips[0])))
        return 0
    if flags.tuned:
        print(json.dumps(tuned_kernels(flags.chips[0])))
        return 0

    seeds = range(flags.first, flags.first + flags.circuits)
    tasks = [(chip, seeds[i : i + 25]) for i in range(0, len(seeds), 25) for chip in flags.chips]
    totals = {chip: Counter() for chip in flags.chips}
    # A process remembers kernels by their shapes, so each task needs a new one.
    with ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        results = pool.map(circuit_kernels, *zip(*tasks, strict=True))
        for (chip, part), (kernels, failures) in zip(tasks, results, strict=True):
            loops = [kernel for kernel in kernels if kernel["name"] == "sweep"]
            totals[chip].update({"circuits": len(part), "failed": len(failures), "time loops": len(loops)})
            totals[chip].update({"that wait": sum(kernel["waits"] for kernel in loops)})
            totals[chip].update({"that spill registers": sum(kernel["spilled"] > 0 for kernel in loops)})
            sparse = [kernel for kernel in kernels if kernel["name"] in SPARSE_KERNELS]
            totals[chip].update({"sparse kernels": len(sparse), "that spill": sum(k["spilled"] > 0 for k in sparse)})
            print(f"sm_{chip}:", ", ".join(f"{n} {what}" for what, n in totals[chip].items()), flush=True)
    return int(any(total["failed"] for total in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
