"""What trainer/adapters/ assumes of peft's layers."""

import re

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import Linear
from torch import nn


def adapted(device="cpu", **options):
    with torch.device(device):
        model = nn.ModuleDict({"out": nn.Linear(4, 6), "block": nn.ModuleDict({"out": nn.Linear(4, 6)})})
        config = LoraConfig(r=2, lora_alpha=6, init_lora_weights=False, target_modules=re.escape("out"), **options)
        inject_adapter_in_model(config, model, "ours")
    return model


def test_targets_given_as_text_are_one_exact_pattern():
    model = adapted()
    assert (type(model.out), type(model.block.out)) == (Linear, nn.Linear)


def test_a_layer_holds_its_base_matrices_and_scale_by_the_adapters_name():
    layer, inputs = adapted().out, torch.randn(3, 4)
    down, up = layer.lora_A["ours"].weight, layer.lora_B["ours"].weight
    assert (layer.scaling["ours"], layer.use_dora["ours"], "ours" in layer.lora_magnitude_vector) == (3, False, False)
    torch.testing.assert_close(layer(inputs), layer.base_layer(inputs) + 3 * inputs @ down.T @ up.T)


def test_dropout_is_a_module_of_that_class_only_when_asked_for():
    assert isinstance(adapted(lora_dropout=0.1).out.lora_dropout["ours"], nn.Dropout)
    assert not isinstance(adapted().out.lora_dropout["ours"], nn.Dropout)


def test_a_dora_goes_onto_a_skeleton_with_a_magnitude_for_each_output():
    model = adapted("meta", use_dora=True)
    assert model.out.lora_magnitude_vector["ours"].weight.shape == (6,)
    assert all(parameter.is_meta for parameter in model.parameters())
