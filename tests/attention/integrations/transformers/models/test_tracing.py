"""Compiled, exported and traced models must not keep the batch that they first saw."""

import pytest
import torch
from transformers import AutoModel, CompileConfig

from support.models import DECODERS, GROUPED, IDS, PADDING, RIGHT, SIZES, build

ONE_LAYER = GROUPED | {"num_hidden_layers": 1}
COUNTED = torch.arange(12).expand(3, -1).contiguous()
BATCHES = [(RIGHT, COUNTED), (PADDING["left"], COUNTED), (RIGHT, COUNTED % 5)]


@pytest.fixture
def graphs():
    """A list of the graphs that its `compile` is given."""

    class Graphs(list):
        def compile(self, graph, inputs, **_):
            self.append(graph)
            return graph

        def __deepcopy__(self, memo):  # as generate does to its settings
            return self

    torch.compiler.reset()
    return Graphs()


def assert_same_on_each_batch(traced, model):
    for mask, positions in BATCHES:
        batch = {"input_ids": IDS, "attention_mask": mask, "position_ids": positions, "use_cache": False}
        found, expected = (each(**batch).logits[mask.bool()] for each in (traced, model))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model(graphs, fullgraph):
    model = build("llama", ONE_LAYER)
    assert_same_on_each_batch(torch.compile(model, backend=graphs.compile, fullgraph=fullgraph), model)
    # Where it may, it leaves the graph for the sake of a fused kernel.
    assert any("attn.forward" in graph.code for graph in graphs) == fullgraph


def test_an_exported_model():
    model = build("llama", ONE_LAYER)
    batch = {"input_ids": IDS, "attention_mask": RIGHT, "position_ids": COUNTED, "use_cache": False}
    assert_same_on_each_batch(torch.export.export(model, (), batch).module(), model)


def test_jit_trace_is_refused():
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace"):
        torch.jit.trace(build("bert", SIZES, auto=AutoModel), (IDS, RIGHT), strict=False)


@pytest.mark.parametrize(("family", "padding"), [("llama", "none"), ("llama", "left"), ("gpt_oss", "none")])
def test_generation_with_a_static_cache_is_one_graph(graphs, family, padding):
    config = CompileConfig(backend=graphs.compile, mode=None, fullgraph=True)
    config._compile_all_devices = True
    settings = DECODERS[family] | ({"layer_types": ["full_attention"] * 2} if family == "gpt_oss" else {})
    options = {"attention_mask": PADDING[padding], "max_new_tokens": 6}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    found = build(family, settings).generate(
        IDS, **options, cache_implementation="static", compile_config=config
    )
    expected = build(family, settings, "eager").generate(IDS, **options)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert [graph.code.count("torch.ops.attn.forward") for graph in graphs] == [2]


def test_a_compiled_forward_has_a_graph_for_the_prompt_and_one_for_the_steps(graphs):
    model = build("llama", ONE_LAYER)
    options = {"attention_mask": PADDING["left"], "max_new_tokens": 4}
    expected = model.generate(IDS, **options)
    model.forward = torch.compile(model.forward, backend=graphs.compile, dynamic=False)
    assert torch.equal(model.generate(IDS, **options, cache_implementation="static"), expected)
    assert len(graphs) == 2
