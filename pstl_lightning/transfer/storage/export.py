"""A model as ONNX or a torch program: files that run without this package, on batches of any size."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_leaves, tree_map_only

from pstl_lightning.contracts import Exportable, module_hooks
from pstl_lightning.errors import InputError, cause_of
from pstl_lightning.files import atomic_write

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""A call's arguments, by position and by name."""

_TRACED_SIZE, _CHECKED_SIZES = 2, (1, 3)
"""Tracing takes a size of 1 to be fixed."""
_REMEDY = "Export to .safetensors instead, or define export_model to return a network that can be traced."


def export_program(module: LightningModule, path: Path) -> None:
    """Write ``module`` in the format of the path's suffix, once that is seen to give the same outputs."""
    suffix, kind = path.suffix.lower(), type(module).__name__
    if suffix == ".onnx" and not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("ONNX needs further packages. Run: pip install 'pstl_lightning[onnx]'")
    model = module_hooks(module).export_model() or _from_example(module)
    model.network.eval()
    try:
        with torch.no_grad(), _quiet():
            batches = [_resized(model.inputs, size) for size in _CHECKED_SIZES]
            expected = [model.network(*args, **kwargs) for args, kwargs in batches]
            content, exported = WRITERS[suffix](_trace(model), model)
            agrees = all(map(_close, (exported(*args, **kwargs) for args, kwargs in batches), expected))
    except Exception as error:  # A user's forward, and each tracer, can fail in any way.
        cause = cause_of(error.__cause__ or error)
        raise InputError(f"{kind} cannot be exported to {suffix} ({cause}). {_REMEDY}") from error
    if not agrees:
        raise InputError(f"{kind} would give other outputs as {suffix}, so nothing was written. {_REMEDY}")
    with atomic_write(path) as partial:
        partial.write_bytes(content)


def _from_example(module: LightningModule) -> Exportable:
    if (example := module.example_input_array) is None:
        raise InputError(
            f"To trace {type(module).__name__}, export needs a batch that its forward takes. Set its "
            "example_input_array, or export to .safetensors."
        )
    return Exportable(module, example if isinstance(example, tuple | dict) else (example,))


def _resized(inputs: tuple[Any, ...] | dict[str, Any], size: int) -> Arguments:
    given = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    batch: Arguments = tree_map_only(
        Tensor, lambda it: it[torch.arange(size) % len(it)] if it.ndim else it, given
    )
    return batch


def _trace(model: Exportable) -> ExportedProgram:
    batch, shapes = _resized(model.inputs, _TRACED_SIZE), ShapesCollection()
    for tensor in _tensors(batch):
        shapes[tensor] = {0: Dim.DYNAMIC} if tensor.ndim else {}
    program = torch.export.export(model.network, *batch, dynamic_shapes=shapes, strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    return program


def _as_pt2(program: ExportedProgram, model: Exportable) -> tuple[bytes, Callable[..., Any]]:
    program.example_inputs = None  # They may be somebody's data.
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files=model.metadata)
    return buffer.getvalue(), program.module()


def _as_onnx(program: ExportedProgram, model: Exportable) -> tuple[bytes, Callable[..., Any]]:
    from onnxruntime import InferenceSession

    converted = torch.onnx.export(program, output_names=model.outputs or None, dynamo=True, verbose=False)
    assert converted is not None
    converted.model.metadata_props.update(model.metadata)
    content = converted.model_proto.SerializeToString()
    session = InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(*args: Any, **kwargs: Any) -> list[Tensor]:
        pairs = zip(session.get_inputs(), _tensors((args, kwargs)), strict=True)
        return list(map(torch.from_numpy, session.run(None, {it.name: own.numpy() for it, own in pairs})))

    return content, run


WRITERS = {".onnx": _as_onnx, ".pt2": _as_pt2}


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _close(outputs: Any, expected: Any) -> bool:
    return all(
        found.shape == own.shape
        and torch.allclose(found.double(), own.double(), 1e-3, 1e-3 * float(own.double().abs().max()) + 1e-6)
        for found, own in zip(_tensors(outputs), _tensors(expected), strict=True)
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters' warnings are about their own workings, and the outputs are checked anyway."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
