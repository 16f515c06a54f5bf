"""An exported program, flattened: tensors by name go in, and tensors by name come out."""

from __future__ import annotations

import operator
from typing import Any, Callable, Iterator

import numpy as np
import torch
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from ..recorder import Fault, Tensor

Around = Callable[[Any, Callable[[], Any]], Any]  # given a node and what computes it, returns its value


def to_torch(tensor: Tensor, order: list[int], device: str) -> Any:
    """With its dimensions in this order in memory. Always a copy, since a program may write to its inputs."""
    plain = torch.empty(tuple(tensor.shape), dtype=getattr(torch, tensor.dtype))
    plain.reshape(-1).view(torch.uint8).numpy()[:] = np.frombuffer(tensor.data, np.uint8)
    return torch.empty_permuted(plain.shape, order, dtype=plain.dtype, device=device).copy_(plain)


def type_name(value: Any) -> str:
    return str(value.dtype).rpartition(".")[2]


def from_torch(value: Any) -> Tensor:
    """Of a tensor on any device, or a number."""
    value = torch.as_tensor(value).detach().to("cpu").to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.reshape(-1))
    return Tensor(type_name(value), list(value.shape), flat.view(torch.uint8).numpy().data)


def _health_check() -> Any:
    """Through a file, since that is how models come."""

    class Square(torch.nn.Module):  # type: ignore[misc]
        def forward(self, x: Any) -> Any:
            return x @ x

    torch.export.save(torch.export.export(Square(), (torch.ones(8, 8),)), "health.pt2")
    return torch.export.load("health.pt2")


class Program:
    def __init__(self, settings: dict[str, Any], feed: dict[str, Tensor], device: str) -> None:
        self._feed, self._device = feed, device
        self._outputs, self._orders = settings["outputs"], settings["dimension_orders"]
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
            (getattr(each.arg, "name", None), getattr(each.arg, "value", None))
            for each in exported.graph_signature.input_specs
            if each.kind.name == "USER_INPUT"
        ]
        self._structure = exported.call_spec.in_spec

    def first_call(self) -> dict[str, Tensor]:
        """As the program's user would make it, through its checks of the inputs. Returns the outputs."""
        given = self.inputs()
        before, versions = self._writes_to_state(), [each._version for each in given.values()]
        outputs = self.checked_call(given)
        self.has_state = self._writes_to_state() != before
        self.changes_inputs = [each._version for each in given.values()] != versions
        return outputs

    def checked_call(self, given: dict[str, Any]) -> dict[str, Tensor]:
        args, kwargs = pytree.tree_unflatten(self.arguments(given), self._structure)
        results = pytree.tree_leaves(self._module(*args, **kwargs))
        return {name: from_torch(value) for name, value in self.named(results)}

    def _writes_to_state(self) -> list[int]:
        held = (
            operator.attrgetter(node.target)(self._module) for node in self._module.graph.nodes if node.op == "get_attr"
        )
        return [each._version for each in held if isinstance(each, torch.Tensor)]

    def flatten(self) -> None:
        """Takes those checks and the packing of arguments out of all later calls."""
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
        """Their bytes in the order that they have in memory."""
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
