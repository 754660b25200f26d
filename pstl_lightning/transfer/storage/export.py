"""A model as ONNX or a torch program: files that run without this package, on any batch size and length."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.export import Dim, ExportedProgram, ShapesCollection

from pstl_lightning.contracts import Exportable, module_hooks
from pstl_lightning.errors import InputError, cause_of
from pstl_lightning.files import atomic_write
from pstl_lightning.transfer.storage.examples import Example, Length, tensors_in

log = logging.getLogger(__name__)

_TRACED_SIZE, _CHECKED_SIZES = 2, (1, 3)
"""Tracing takes a size of 1 to be fixed."""
_MOST_ONNX_BYTES = 3 * 2**29
"""A file cannot pass 2 GiB. Larger weights go into a second one."""
_REMEDY = "Export to .safetensors instead, or define export_model to return a network that can be traced."


def export_program(module: LightningModule, path: Path) -> None:
    """Write ``module`` in the format of the path's suffix, once that is seen to give the same outputs."""
    suffix, kind = path.suffix.lower(), type(module).__name__
    if suffix == ".onnx" and not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("ONNX needs further packages. Run: pip install 'pstl_lightning[onnx]'")
    model = module_hooks(module).export_model() or _from_example(module)
    model.network.eval()
    with atomic_write(path) as partial, TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        try:
            agrees = _write_draft(model, draft)
        except OSError:
            raise
        except Exception as error:  # A user's forward, and each tracer, can fail in any way.
            cause = cause_of(error.__cause__ or error)
            raise InputError(f"{kind} cannot be exported to {suffix} ({cause}). {_REMEDY}") from error
        if not agrees:
            raise InputError(
                f"{kind} would give other outputs as {suffix}, so nothing was written. {_REMEDY}"
            )
        for weights in set(Path(folder).iterdir()) - {draft}:
            if (beside := path.with_name(weights.name)).exists():
                raise InputError(f"{beside} already exists. Give another --output.")
            weights.replace(beside)
            log.warning(
                f"The weights are too large for one file, and lie in {beside}. Keep the two together."
            )
        draft.replace(partial)


def _from_example(module: LightningModule) -> Exportable:
    if (example := module.example_input_array) is None:
        raise InputError(
            f"To trace {type(module).__name__}, export needs a batch that its forward takes. Set its "
            "example_input_array, or export to .safetensors."
        )
    return Exportable(module, example if isinstance(example, tuple | dict) else (example,))


@torch.no_grad()
def _write_draft(model: Exportable, path: Path) -> bool:
    """Let sequences have any length, if the network can be traced so. Tell whether the file agrees."""
    example = Example.of(model.inputs)
    if lengths := example.free_lengths(model.network):
        with suppress(Exception):  # A lasting fault shows in the second attempt.
            if _write_checked(model, example, lengths, path):
                return True
    agrees = _write_checked(model, example, [], path)
    if lengths and agrees:
        log.warning(f"The network cannot be traced for any length, so {path.name} takes only the example's.")
    return agrees


def _write_checked(model: Exportable, example: Example, lengths: list[Length], path: Path) -> bool:
    examples = [example.with_batch(size) for size in _CHECKED_SIZES]
    examples += [examples[-1].with_other(length) for length in lengths]
    with _quiet():
        expected = [each.give_to(model.network) for each in examples]
        program = _trace(model, example.with_batch(_TRACED_SIZE), lengths)
        exported = WRITERS[path.suffix.lower()](program, model, path)
        return all(map(_close, (each.give_to(exported) for each in examples), expected))


def _trace(model: Exportable, example: Example, lengths: list[Length]) -> ExportedProgram:
    shapes = ShapesCollection()
    for place, tensor in enumerate(example.tensors):
        axes = [0, *(length[place] for length in lengths if place in length)]
        shapes[tensor] = dict.fromkeys(axes, Dim.DYNAMIC) if tensor.ndim else {}
    program = torch.export.export(model.network, *example, dynamic_shapes=shapes, strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    return program


def _as_pt2(program: ExportedProgram, model: Exportable, path: Path) -> Callable[..., Any]:
    program.example_inputs = None  # They may be somebody's data.
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files=model.metadata)
    path.write_bytes(buffer.getbuffer())
    return program.module()


def _as_onnx(program: ExportedProgram, model: Exportable, path: Path) -> Callable[..., Any]:
    from onnxruntime import InferenceSession

    converted = torch.onnx.export(program, output_names=model.outputs or None, dynamo=True, verbose=False)
    assert converted is not None
    converted.model.metadata_props.update(model.metadata)
    size = sum(tensor.nbytes for tensor in program.state_dict.values())
    converted.save(path, external_data=size > _MOST_ONNX_BYTES)
    session = InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*args: Any, **kwargs: Any) -> list[Tensor]:
        pairs = zip(session.get_inputs(), tensors_in((args, kwargs)), strict=True)
        return list(map(torch.from_numpy, session.run(None, {it.name: own.numpy() for it, own in pairs})))

    return run


WRITERS = {".onnx": _as_onnx, ".pt2": _as_pt2}


def _close(outputs: Any, expected: Any) -> bool:
    return all(
        found.shape == own.shape
        and torch.allclose(found.double(), own.double(), 1e-3, 1e-3 * float(own.double().abs().max()) + 1e-6)
        for found, own in zip(tensors_in(outputs), tensors_in(expected), strict=True)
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
