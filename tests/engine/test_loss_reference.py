"""Loss and gradients against a plain loop on the stock pipeline, peft and diffusers' schedulers."""

import numpy as np
import pytest
import stock
import torch
from assembly import assemble
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_snr
from harness import FAMILIES, photos, recipe_for, stock_pipeline
from peft import LoraConfig
from PIL import Image

from trainer.lora.attach import adapted_layers
from trainer.memory.settings import Settings


def reference_loss(pipe, path, caption, row, gamma=None, mask=1.0):
    tokens, pooled = stock.encode_prompt(pipe, caption)
    clean, noise, time = (
        stock.latent(pipe, stock.posterior(pipe, path), row["latent_draw"]),
        row["noise"][None],
        row["time"][None],
    )
    _, channels, height, width = clean.shape
    weight = 1.0
    if stock.is_flux(pipe):
        packed = pipe.transformer(
            hidden_states=pipe._pack_latents((1 - time) * clean + time * noise, 1, channels, height, width),
            timestep=time,
            guidance=torch.ones(1) if pipe.transformer.config.guidance_embeds else None,
            pooled_projections=pooled,
            encoder_hidden_states=tokens,
            txt_ids=torch.zeros(tokens.shape[1], 3),
            img_ids=pipe._prepare_latent_image_ids(1, height // 2, width // 2, "cpu", torch.float32),
        ).sample
        prediction, target = pipe._unpack_latents(packed, 2 * height, 2 * width, 2), noise - clean
    else:
        scheduler, time, size = DDPMScheduler.from_config(pipe.scheduler.config), time.long(), (2 * height, 2 * width)
        added = None
        if pooled is not None:
            ids = pipe._get_add_time_ids(size, (0, 0), size, torch.float32, pooled.shape[-1])
            added = {"text_embeds": pooled, "time_ids": ids}
        prediction = pipe.unet(scheduler.add_noise(clean, noise, time), time, tokens, added_cond_kwargs=added).sample
        predicts_v = scheduler.config.prediction_type == "v_prediction"
        target = scheduler.get_velocity(clean, noise, time) if predicts_v else noise
        if gamma:
            snr = compute_snr(scheduler, time)
            weight = snr.clamp(max=gamma) / (snr + predicts_v)
    return (weight * (mask * (prediction - target) ** 2).mean()).sum()


def mirror(trainee, model, lora):
    """The stock pipeline with peft's own adapters, holding the trainee's values, made random first."""
    pipe, pairs = stock_pipeline(model), []
    for component, ours in trainee.networks.modules():
        theirs = getattr(pipe, component)
        if names := [name for name, _ in adapted_layers(ours)]:
            targets = "|".join(names)
            theirs.add_adapter(
                LoraConfig(r=lora.rank, lora_alpha=lora.alpha, use_dora=lora.dora, target_modules=targets)
            )
        for name, parameter in ours.named_parameters():
            if parameter.requires_grad:
                parameter.data.add_(0.05 * torch.randn_like(parameter))
                theirs.get_parameter(name).requires_grad_().data.copy_(parameter)
                pairs.append((parameter, theirs.get_parameter(name)))
    return pipe, pairs


def assert_same_gradients(pairs):
    def joined(side):
        return torch.cat(
            [(torch.zeros_like(p[side]) if p[side].grad is None else p[side].grad).flatten() for p in pairs]
        )

    assert joined(1).norm() > 0
    assert (joined(0) - joined(1)).norm() <= 1e-4 * joined(1).norm()


CASES = [(family, "lora", {}) for family in FAMILIES] + [
    ("flux1-dev", "full", {}),
    ("sdxl", "full", {}),
    ("flux1-dev", "lora", {"dora": True}),
    ("flux1-dev", "lora", {"targets": "all_linear"}),
    ("sd15", "lora", {"dora": True, "targets": "all_linear"}),
]


@pytest.mark.parametrize(("family", "method", "lora"), CASES)
@pytest.mark.parametrize("trains_text", [False, True])
def test_loss_and_gradients_equal_the_reference(tiny, tmp_path, family, method, lora, trains_text):
    torch.manual_seed(0)
    sizes, gamma = ((32, 16),), None if "flux" in family else 0.5
    subject, other = photos(tmp_path / "sks", 1, sizes=sizes), photos(tmp_path / "any", 1, False, sizes, seed=1)
    recipe = recipe_for(
        tiny(family),
        subject,
        tmp_path / "run",
        method=method,
        data={"resolution": 23},
        prior={"prompt": "a thing", "images": str(other), "count": 1, "weight": 0.3},
        lora={"alpha": 10, **lora},
        train={"batch_size": 2, "min_snr": gamma, "text_encoder": trains_text},
    )
    trainee, feed = assemble(recipe, Settings(micro_batch=3, checkpointing=3, keep_attention=True))
    pipe, pairs = mirror(trainee, tiny(family), recipe.lora)
    passes = feed.passes(0)
    loss = trainee.accumulate(passes)
    rows = [row for rows in passes for row in rows]
    expected = sum(reference_loss(pipe, subject / "0.png", "aaa sks 0", row, gamma) for row in rows[:2]) / 2
    expected += 0.3 * sum(reference_loss(pipe, other / "0.png", "a thing", row, gamma) for row in rows[2:]) / 2
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(pairs)


def test_masked_loss_counts_only_the_white_part(tiny, tmp_path):
    subject, masks = photos(tmp_path / "sks", 1), tmp_path / "masks"
    masks.mkdir()
    Image.fromarray(np.pad(np.full((16, 8), 255, np.uint8), ((0, 0), (0, 8)))).save(masks / "0.png")
    data = {"masked_loss": True, "sources": [{"images": str(subject), "masks": str(masks)}]}
    trainee, feed = assemble(recipe_for(tiny("sd15"), subject, tmp_path / "run", data=data), Settings())
    [[row]] = feed.passes(0)
    expected = reference_loss(
        stock.pipeline(tiny("sd15")), subject / "0.png", "aaa sks 0", row, mask=torch.arange(8) < 4
    )
    assert trainee.loss([row]).item() == pytest.approx(expected.item(), rel=1e-5)
