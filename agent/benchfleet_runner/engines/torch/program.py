"""An exported program, flattened: tensors by name go in, and tensors by name come out."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, Callable, Iterator

import numpy as np
import torch
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from ...faults import Fault
from ...recorder import Tensor

if TYPE_CHECKING:
    from .settings import TorchSettings

Around = Callable[[Any, Callable[[], Any]], Any]  # given a node and what computes it, returns its value


def to_torch(tensor: Tensor, order: list[int], device: str) -> Any:
    """Returns the tensor with its dimensions in this order in memory.

    It is always a copy, since a program may write to its inputs.
    """
    plain = torch.empty(tuple(tensor.shape), dtype=getattr(torch, tensor.dtype))
    plain.reshape(-1).view(torch.uint8).numpy()[:] = np.frombuffer(tensor.data, np.uint8)
    return torch.empty_permuted(plain.shape, order, dtype=plain.dtype, device=device).copy_(plain)


def type_name(value: Any) -> str:
    return str(value.dtype).rpartition(".")[2]


def from_torch(value: Any) -> Tensor:
    """Copies a torch tensor on any device, or a number, into a Tensor."""
    value = torch.as_tensor(value).detach().to("cpu").to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.reshape(-1))
    return Tensor(type_name(value), list(value.shape), flat.view(torch.uint8).numpy().data)


def _health_check() -> Any:
    """Returns a small exported program. It goes through a file, since that is how models come."""

    class Square(torch.nn.Module):  # type: ignore[misc]
        def forward(self, x: Any) -> Any:
            return x @ x

    torch.export.save(torch.export.export(Square(), (torch.ones(8, 8),)), "health.pt2")
    return torch.export.load("health.pt2")


class Program:
    """An exported program, loaded onto a device, and the inputs that it is timed with."""

    def __init__(self, settings: TorchSettings, feed: dict[str, Tensor], device: str) -> None:
        self._feed = feed
        self._device = device
        self._outputs = settings["outputs"]
        self._orders = settings["dimension_orders"]
        try:
            exported = torch.export.load(settings["model"]) if settings["model"] else _health_check()
            exported = move_to_device_pass(exported, device)
            self._module = exported.module()
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = " ".join(str(error).split())
            raise Fault(
                f"torch {torch.__version__} cannot load the archive, which {settings['exported_by']} wrote: {cause}"
            ) from error
        # A constant that was an argument at export is still one. It has a value where a tensor has a name.
        self._parameters: list[tuple[Any, Any]] = [
            (getattr(spec.arg, "name", None), getattr(spec.arg, "value", None))
            for spec in exported.graph_signature.input_specs
            if spec.kind.name == "USER_INPUT"
        ]
        self._structure = exported.call_spec.in_spec

    def first_call(self) -> dict[str, Tensor]:
        """Calls the program as its user would, with its checks of the inputs, and returns the outputs.

        It also notes whether the program writes to its state or its inputs.
        """
        given = self.inputs()
        before, versions = self._writes_to_state(), [tensor._version for tensor in given.values()]
        outputs = self.checked_call(given)
        self.has_state = self._writes_to_state() != before
        self.changes_inputs = [tensor._version for tensor in given.values()] != versions
        return outputs

    def checked_call(self, given: dict[str, Any]) -> dict[str, Tensor]:
        args, kwargs = pytree.tree_unflatten(self.arguments(given), self._structure)
        results = pytree.tree_leaves(self._module(*args, **kwargs))
        return {name: from_torch(value) for name, value in self.named(results)}

    def _writes_to_state(self) -> list[int]:
        """Returns torch's count of writes for each of the program's own tensors."""
        held = (
            operator.attrgetter(node.target)(self._module) for node in self._module.graph.nodes if node.op == "get_attr"
        )
        return [value._version for value in held if isinstance(value, torch.Tensor)]

    def flatten(self) -> None:
        """Takes the checks of the inputs and the packing of arguments out of all later calls."""
        graph = self._module.graph
        for node in list(graph.nodes):
            if node.op == "call_module" and node.target == "_guards_fn":
                graph.erase_node(node)
        graph.set_codegen(torch.fx.graph.CodeGen())
        self._module.recompile()
        self.call: Callable[..., Any] = self._module.forward

    def inputs(self, feed: dict[str, Tensor] | None = None) -> dict[str, Any]:
        return {
            name: to_torch(tensor, self._orders[name], self._device) for name, tensor in (feed or self._feed).items()
        }

    def inputs_as_stored(self) -> dict[str, Tensor]:
        """Returns the inputs with their bytes in the order that they have in memory."""
        return {name: from_torch(value.permute(self._orders[name])) for name, value in self.inputs().items()}

    def arguments(self, inputs: dict[str, Any]) -> list[Any]:
        return [inputs.get(name, value) for name, value in self._parameters]

    def named(self, results: Any) -> Iterator[tuple[str, Any]]:
        return ((name, value) for name, value in zip(self._outputs, results) if name)

    def interpret(self, arguments: list[Any], around: Around) -> Any:
        """Runs node by node, and returns what `call` would."""
        return _Interpreter(self._module, around).run(*arguments, enable_io_processing=False)


class _Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: Any, around: Around) -> None:
        super().__init__(module)
        self._around = around

    def run_node(self, node: Any) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        return self._around(node, lambda: node.target(*args, **kwargs))
