"""For every family, each tap is read, minds neither batch nor padding, and is saved and exported."""

import copy
from functools import cache

import pytest
import torch
from torch import nn

from pstl_lightning import add_taps
from pstl_lightning.networks.taps import taps_of
from tests.networks.taps.families import FAMILIES
from tests.tapped_networks import logits, move_taps, read

pytestmark = pytest.mark.filterwarnings("ignore")
every_family = pytest.mark.parametrize("name", FAMILIES)
QUICK_IN_ONNX = ["torchvision mobilenet", "bert", "wav2vec2"]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)


@cache
def searched(name):
    """Return a network whose taps all have weights, some samples, their batch and its outputs."""
    torch.manual_seed(0)
    family = FAMILIES[name]
    network, samples = family.build(), family.samples()
    batch = family.batch(samples)
    bare = logits(network, **batch)
    assert_close(logits(add_taps(network), **batch), bare)
    move_taps(network, **batch)
    outputs = logits(network, **batch)
    assert (outputs - bare).abs().max() > 0.05
    return network, samples, batch, outputs


@every_family
def test_every_tensor_that_a_tapped_layer_takes_from_the_samples_is_read(name):
    network, samples, batch, _ = searched(name)
    network = copy.deepcopy(network)
    taps, calls = taps_of(network), {}
    for index, tap in enumerate(taps.taps):

        def note(_, args, output, index=index, tap=tap):
            calls.setdefault(index, []).append(output if tap.reads_output else args[0])

        network.get_submodule(tap.layer).register_forward_hook(note)
    logits(network, **FAMILIES[name].batch(samples[:1]))
    alone, calls = calls, {}

    reading = read(network, **batch)

    # What has the same shape for one sample, such as relative positions, is not the samples'.
    taken = {
        id(tensor): taps.taps[index].layer
        for index, tensors in calls.items()
        for tensor, single in zip(tensors, alone[index], strict=True)
        if tensor.is_nested or tensor.shape != single.shape
    }
    found = {id(calls[site.tap][site.call]) for site in reading.features}
    assert [layer for tensor, layer in taken.items() if tensor not in found] == []
    assert len(found) >= 4 and taps.head_site in reading.features and not reading.late


@every_family
def test_outputs_depend_on_neither_batch_nor_padding(name):
    network, samples, _, outputs = searched(name)
    family = FAMILIES[name]
    assert_close(torch.cat([logits(network, **family.batch([sample])) for sample in samples]), outputs)
    # As many texts as tokens.
    assert_close(logits(network, **family.batch([*samples, *samples[:2]]))[:5], outputs)
    if family.pads:
        assert_close(logits(network, **family.batch(samples, 2 * len(samples[0]) + 1)), outputs)


@every_family
def test_a_new_network_that_loads_the_weights_gives_the_outputs(name, tmp_path):
    network, samples, _, outputs = searched(name)
    family = FAMILIES[name]
    twins = [add_taps(family.build())]
    twins[0].load_state_dict(network.state_dict())
    if hasattr(network, "save_pretrained"):
        network.save_pretrained(tmp_path)
        twins.append(add_taps(type(network).from_pretrained(tmp_path, use_kernels=False)))
    for twin in twins:
        assert_close(logits(twin, **family.batch([*samples, *samples[:2]]))[:5], outputs)


class Logits(nn.Module):
    def __init__(self, network, names):
        super().__init__()
        self.network, self.names = network, names

    def forward(self, inputs):
        outputs = self.network(**dict(zip(self.names, inputs, strict=True)))
        return getattr(outputs, "logits", outputs)


@cache
def exported(name):
    """Return a program that was traced on all samples, three others, and their outputs."""
    network, samples, batch, outputs = searched(name)
    inputs = list(batch.values())
    shapes = [[{0: torch.export.Dim.AUTO}] * len(inputs)]
    with torch.no_grad():
        program = torch.export.export(
            Logits(network, list(batch)), (inputs,), dynamic_shapes=shapes, strict=False
        )
    order = [4, 0, 2]
    return program, list(FAMILIES[name].batch([samples[index] for index in order]).values()), outputs[order]


# Longformer's own code branches on its inputs' values, so it cannot be exported with taps or without.
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "longformer"])
def test_an_exported_program_gives_the_outputs(name):
    if name == "wavlm" and torch.__version__ < "2.14":
        pytest.skip("older releases of torch cannot export WavLM, with taps or without")
    program, inputs, expected = exported(name)
    assert_close(program.module()(inputs), expected)


@pytest.mark.parametrize("name", QUICK_IN_ONNX)
def test_onnx_gives_the_outputs(name):
    from onnxruntime import InferenceSession

    program, inputs, expected = exported(name)
    session = InferenceSession(torch.onnx.export(program, verbose=False).model_proto.SerializeToString())
    feed = {it.name: tensor.numpy() for it, tensor in zip(session.get_inputs(), inputs, strict=True)}
    assert_close(torch.from_numpy(session.run(None, feed)[0]), expected)
