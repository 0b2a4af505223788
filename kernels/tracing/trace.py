"""Runs a step function and its autograd adjoint once, on stand-in tensors, and writes down what they did.

Work on constants alone is kept apart, as PyTorch calls. Its results are the rows of a table that the kernels read,
and autograd carries the gradients of those rows back to the learned constants.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from snn.kernels.private.pytorch import Interceptor, changes_arguments, run_backward
from snn.kernels.program import Group, KernelError, Name, Tensors
from snn.kernels.tracing.aten import FACTORIES, OPERATIONS
from snn.kernels.tracing.expression import Node, Pool


@dataclass(eq=False)
class Invariant:
    """A value that is the same at every step: a named constant, or a PyTorch call on other invariants."""

    source: Any
    """The PyTorch operation, or the name of the constant."""
    args: Any = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    differentiable: bool = False
    per_cell: bool = False
    """Whether it may differ from cell to cell."""

    def __post_init__(self) -> None:
        self.per_cell |= any(x.per_cell for x in self.args if isinstance(x, Invariant))

    @property
    def is_number(self) -> bool:
        return self.source is torch.ops.aten.scalar_tensor

    def evaluate(self, constants: Tensors, done: dict["Invariant", Tensor]) -> Tensor:
        if not self.args:
            return constants[self.source]
        if self not in done:
            args = [x.evaluate(constants, done) if isinstance(x, Invariant) else x for x in self.args]
            value = self.source(*args, **self.kwargs)
            done[self] = value if self.differentiable else value.detach()
        return done[self]


@dataclass(frozen=True)
class Trace:
    """Leaves are `state`, `drive`, `row`, and the cotangents `d_state` and `d_signal`."""

    pool: Pool
    states: tuple[Node, ...]
    signals: tuple[Node, ...]
    d_states: tuple[Node, ...]
    d_drives: tuple[Node, ...]
    d_rows: dict[Node, Node]


class _Tracer(Interceptor):
    def __init__(self, name: Name, numbers_vary: bool) -> None:
        super().__init__()
        self.numbers_vary = numbers_vary
        self.name, self.pool, self.in_adjoint = name, Pool(), False
        self.numbers: list[str] = []
        self.seen: dict[int, tuple[Tensor, Node | Invariant]] = {}  # holding the tensor keeps its id unique

    def refuse(self, what: str) -> KernelError:
        return KernelError(
            f"the step of {self.name!r} uses {what}, which the fused backends cannot compile. A step is made of "
            f"elementwise operations on float32 tensors; backend='reference' runs any PyTorch code"
        )

    def bind(self, tensor: Tensor, value: Node | Invariant) -> Tensor:
        self.seen[id(tensor)] = tensor, value
        return tensor

    def lookup(self, tensor: Tensor) -> Node | Invariant:
        if id(tensor) in self.seen:
            return self.seen[id(tensor)][1]
        if tensor.requires_grad or tensor.numel() != 1:
            raise self.refuse("a tensor that is not one of its constants")
        self.numbers.append(repr(tensor.item()))
        return self.pool.wrap(tensor.item())

    def node(self, x: Tensor | float) -> Node:
        value = self.lookup(x) if isinstance(x, Tensor) else self.pool.wrap(x)
        if self.numbers_vary and isinstance(value, Node) and value.op == "literal" and not value.binary:
            value = Invariant(torch.ops.aten.scalar_tensor, [value.label], {"dtype": torch.float32, "device": "cpu"})
        return self.pool.leaf("row", value) if isinstance(value, Invariant) else value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name in ("_local_scalar_dense", "is_nonzero", "equal"):
            raise self.refuse("a tensor as a Python number or condition (use torch.where)")
        if changes_arguments(func) and not self.in_adjoint:
            raise self.refuse(f"the in-place operation {name}")
        try:
            out = func(*args, **kwargs)
        except IndexError:  # it named an axis that a stand-in lacks
            raise self.refuse(f"the operation {name}") from None
        self.numbers += [repr(x) for x in (*args, *kwargs.values()) if isinstance(x, int | float)]
        if not isinstance(out, Tensor) or torch.Tag.nondeterministic_seeded in func.tags:
            raise self.refuse(f"the operation {name}")
        if name in FACTORIES:
            if name == "lift_fresh" and out.numel() != 1:
                raise self.refuse("a tensor that is not one of its constants")
            self.numbers += [repr(out.item())] if name == "lift_fresh" else []
            return self.bind(out, self.pool.wrap(0.0 if name == "empty_like" else out.flatten()[0].item()))
        values = [self.lookup(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        fixed = all(isinstance(x, Invariant) or x.op == "literal" for x in values)
        if fixed and OPERATIONS.get(name) is OPERATIONS["view"] and isinstance(values[0], Invariant):
            return self.bind(out, Invariant(torch.ops.aten.alias, values[:1]))
        if fixed and torch.Tag.pointwise in func.tags and not changes_arguments(func) and values:
            operands = [self._operand(x) if isinstance(x, Tensor) else x for x in args]
            if any(isinstance(x, Invariant) for x in operands):
                return self.bind(out, Invariant(func, operands, kwargs))
        if name.removesuffix("_") not in OPERATIONS:
            raise self.refuse(f"the operation {name}")
        exponent = [self.pool.wrap(args[1])] if name == "pow" and not isinstance(args[1], Tensor) else []
        args = [self._argument(args[0]), *(exponent or map(self._argument, args[1:]))]  # it chooses the operations
        kwargs = {key: self._argument(x) for key, x in kwargs.items()}
        try:
            value = OPERATIONS[name.removesuffix("_")](*args, **kwargs)
        except NotImplementedError as error:
            raise self.refuse(str(error)) from None
        return self.bind(out, value.as_bool() if out.dtype == torch.bool else value)

    def _argument(self, x: Any) -> Any:
        return self.node(x) if isinstance(x, Tensor | int | float) else x

    def _operand(self, x: Tensor) -> Invariant | Tensor:
        value = self.lookup(x)
        return value if isinstance(value, Invariant) else torch.tensor(value.label, dtype=x.dtype)

    def divert_invariant_gradients(self) -> dict[Invariant, Tensor]:
        """Stop each gradient where it first reaches an invariant. The result fills as the adjoint runs."""
        caught: dict[Invariant, Tensor] = {}
        for tensor, value in list(self.seen.values()):
            if isinstance(value, Invariant) and tensor.grad_fn is not None:
                if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
                    raise self.refuse("a custom autograd function of learned constants alone")
                value.differentiable = True

                def catch(gradients: Any, value: Invariant = value) -> tuple[None]:
                    if gradients[0] is not None:
                        caught[value] = gradients[0]
                    return (None,)

                tensor.grad_fn.register_prehook(catch)
        return caught


def trace(name: Name, group: Group, drives: Sequence[Name], signals: Sequence[Name]) -> Trace:
    """The step of `group`, with the adjoint of its new state and of `signals`."""
    first, second = _Tracer(name, group.numbers_vary), _Tracer(name, group.numbers_vary)
    result = _trace(first, (2,), group, drives, signals)
    _trace(second, (3, 5), group, drives, signals)
    if first.numbers != second.numbers:  # a stand-in's shape would be baked into the kernel
        raise first.refuse("the shape of a tensor (make it a constant)")
    return result


@torch.inference_mode(False)
@torch.enable_grad()
def _trace(
    tracer: _Tracer, shape: tuple[int, ...], group: Group, drives: Sequence[Name], signals: Sequence[Name]
) -> Trace:
    pool = tracer.pool

    def stand_in(value: Node | Invariant, grad: bool = False) -> Tensor:
        ones = torch.ones(shape, dtype=torch.float32, device="cpu", requires_grad=grad)
        return tracer.bind(ones.clone(), value)  # a clone has a grad_fn to hook

    state = {k: stand_in(pool.leaf("state", i), True) for i, k in enumerate(group.states)}
    drive = {k: stand_in(pool.leaf("drive", i), True) for i, k in enumerate(drives)}
    constants = {k: stand_in(Invariant(k, per_cell=x.ndim > 0)) for k, x in group.fixed.items()}
    constants |= {k: stand_in(Invariant(k, per_cell=True), True) for k in group.learned}
    cotangents = [stand_in(pool.leaf("d_state", i)) for i in range(len(state))]
    cotangents += [stand_in(pool.leaf("d_signal", i)) for i in range(len(signals))]
    sources = [*state.values(), *drive.values()]
    leaves = [constants[k].grad_fn.next_functions[0][0].variable for k in group.learned]  # type: ignore[union-attr]

    # Hooks from around the call, as in activation checkpointing, must not see the stand-ins.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x), tracer:
        new_state, emitted = group.step(dict(state), dict(drive), dict(constants))
        results = [x.float() for x in (*(new_state[k] for k in group.states), *(emitted[k] for k in signals))]
        caught = tracer.divert_invariant_gradients()
        tracer.in_adjoint = True
        live = [(x, g) for x, g in zip(results, cotangents, strict=True) if x.requires_grad]
        gradients: Sequence[Tensor | None] = [None] * len(sources)
        if live:
            outputs, seeds = zip(*live, strict=True)
            gradients = run_backward(outputs, seeds, (*sources, *leaves))

    values = tuple(tracer.node(x).as_float() for x in results)
    adjoint = tuple(tracer.node(0.0 if g is None else g).as_float() for g in gradients[: len(sources)])
    rows = {pool.leaf("row", value): tracer.node(g) for value, g in caught.items()}
    n = len(state)
    return Trace(pool, values[:n], values[n:], adjoint[:n], adjoint[n:], rows)
