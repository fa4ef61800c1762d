"""What trainer/families/ assumes of the insides of diffusers' models and pipelines."""

from unittest import mock

import torch
from diffusers import FluxPipeline

from trainer.models.synthetic import known_family


def flux_inputs(config):
    return {
        "hidden_states": torch.randn(1, 4, config.in_channels),
        "encoder_hidden_states": torch.randn(1, 3, config.joint_attention_dim),
        "pooled_projections": torch.randn(1, config.pooled_projection_dim),
        "timestep": torch.tensor([0.25]),
        "guidance": torch.tensor([2.0]),
        "txt_ids": torch.zeros(3, 3),
        "img_ids": torch.ones(4, 3),
    }


def tiny_flux():
    return known_family("flux1-dev", "tiny").build("transformer").requires_grad_(False)


def test_flux_packs_two_by_two_patches_and_numbers_them_by_row_and_column():
    packed = FluxPipeline._pack_latents(torch.arange(8.0).view(1, 1, 2, 4), 1, 1, 2, 4)
    assert packed.tolist() == [[[0, 1, 4, 5], [2, 3, 6, 7]]]
    assert FluxPipeline._prepare_latent_image_ids(1, 1, 2, "cpu", torch.float32).tolist() == [[0, 0, 0], [0, 0, 1]]


def test_flux_hands_whatever_pos_embed_returns_to_each_attention_processor():
    denoiser, table, given = tiny_flux(), torch.zeros(1), []

    class Processor:
        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, image_rotary_emb=None):
            given.append(image_rotary_emb is table)
            return hidden_states if encoder_hidden_states is None else (hidden_states, encoder_hidden_states)

    denoiser.pos_embed.forward = lambda ids: table
    denoiser.set_attn_processor(Processor())
    denoiser(**flux_inputs(denoiser.config))
    assert given == [True] * 4


def test_fluxs_rotary_table_repeats_each_angle_for_a_pair_of_channels():
    for half in tiny_flux().pos_embed(torch.randn(5, 3)):
        assert torch.equal(half[:, ::2], half[:, 1::2])


def test_fluxs_modulation_layers_all_read_the_silu_of_one_embedding():
    denoiser, read = tiny_flux(), []
    for name in known_family("flux1-dev", "tiny").modulation_layers(denoiser):
        denoiser.get_submodule(name).register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    inputs = flux_inputs(denoiser.config)
    denoiser(**inputs)
    embedded = denoiser.time_text_embed(torch.tensor([250.0]), torch.tensor([2000.0]), inputs["pooled_projections"])
    assert [torch.equal(each, torch.nn.functional.silu(embedded)) for each in read] == [True] * 7


def test_the_vae_tiles_by_two_attributes_and_blends_through_two_methods():
    vae = known_family("sd15", "tiny").build("vae").requires_grad_(False)
    vae.enable_tiling()
    vae.tile_sample_min_size, vae.tile_latent_min_size = 8, 4
    vae.blend_v, vae.blend_h = mock.Mock(wraps=vae.blend_v), mock.Mock(wraps=vae.blend_h)
    vae.decode(torch.randn(1, 4, 6, 6))
    for blend in (vae.blend_v, vae.blend_h):
        before, _, overlap = blend.call_args_list[0].args
        assert (before.shape[2:], overlap) == ((8, 8), 2)


def test_each_half_of_the_vae_works_without_the_other():
    encoding, decoding = (known_family("sd15", "tiny").build("vae") for _ in range(2))
    encoding.decoder = decoding.encoder = None
    assert decoding.decode(encoding.encode(torch.randn(1, 3, 8, 8)).latent_dist.mean).sample.shape == (1, 3, 8, 8)
