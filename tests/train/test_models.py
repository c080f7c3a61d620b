import functools

import pytest
import timm
import torch
import torch.nn.functional as F

from tests.train import tiny
from train.data.loader import EvaluationSampler, load_batches
from train.data.source import DataSource
from train.engine.registry import MODELS
from train.engine.task import TrainingProgress, get_trainable_parameters, sum_loss_terms
from train.models.base import BaseModel, ModulatedConv
from train.models.corrn import Corrn
from train.models.dsrnet import DsrNet
from train.models.fpn import Backbone
from train.models.layers import PairedChannelMlp
from train.models.upsampler import MaskingLevel, create_vdesirr_level
from train.models.vgg import VggLayout, normalise_imagenet
from train.models.zhang import Zhang


def count_parameters(create_model):
    with torch.device("meta"):
        return sum(values.numel() for values in get_trainable_parameters(create_model()))


def create_tiny_task(model, data, **overrides):
    task_type = MODELS[model].load_task_type()
    torch.manual_seed(0)
    task = task_type(
        task_type.resolve_settings(task_type.settings_type.from_dict({"width": 0.125} | overrides), DataSource(data))
    )
    task.initialize_weights()
    task.create_training_modules()
    return task, next(
        load_batches(EvaluationSampler(task.open_dataset(DataSource(data), "train"), 2, 2), torch.device("cpu"))
    )


def test_parameter_counts_are_near_the_published_ones():
    assert count_parameters(BaseModel) == pytest.approx(2.5e6, rel=0.07)
    assert count_parameters(lambda: Zhang(VggLayout())) == pytest.approx(0.39e6, rel=0.01)
    assert count_parameters(lambda: DsrNet(VggLayout())) == 124_602_022
    assert count_parameters(lambda: Corrn(VggLayout(depths=(2, 2, 3, 3, 3)))) == 59_512_039
    masking_count, vdesirr_count = (
        count_parameters(functools.partial(create_model, guided=False))
        for create_model in (MaskingLevel, create_vdesirr_level)
    )
    assert 1 - masking_count / vdesirr_count == pytest.approx(0.29, abs=0.005)


def test_the_backbone_is_timms_efficientnet_b1_at_stride_one():
    backbone, b1 = Backbone(64, 1.0).eval(), timm.create_model("efficientnet_b1", pretrained=False)
    backbone.stages.load_state_dict(b1.blocks[:5].state_dict())
    assert repr(backbone.stages) == repr(b1.blocks[:5])
    stem, levels = backbone.to("meta")(torch.empty(1, 3, 256, 256, device="meta"))
    assert stem.shape == (1, 32, 256, 256)
    assert [level.shape[1:] for level in levels] == [(64, 256 >> level, 256 >> level) for level in range(7)]
    assert [project[0].in_channels for project in backbone.project[:4]] == [16, 24, 40, 112]


def test_the_paired_channel_mlp_equals_the_papers_grouped_convolutions():
    torch.manual_seed(0)
    mlp, first, second = PairedChannelMlp(5, (2, 2, 2, 1), 7), torch.randn(2, 5, 3, 4), torch.randn(2, 5, 3, 4)
    features = torch.stack([first, second], 2).flatten(1, 2)
    for weights, biases in zip(mlp.weights, mlp.biases, strict=True):
        torch.nn.init.normal_(biases)
        kernel = weights.permute(2, 0, 1).reshape(-1, 2, 1, 1)
        features = F.leaky_relu(F.conv2d(features, kernel, biases.T.flatten(), groups=5), 0.2)
    torch.testing.assert_close(mlp(first, second), mlp.mix(features))


def test_modulating_the_features_equals_modulating_and_demodulating_the_kernel():
    torch.manual_seed(0)
    layer, features, gains = ModulatedConv(4), torch.randn(1, 4, 6, 6), torch.randn(1, 4, 1, 1)
    kernel = layer.conv.weight * gains
    kernel = kernel / kernel.square().sum((1, 2, 3), keepdim=True).sqrt()
    torch.testing.assert_close(
        layer(features, gains), F.leaky_relu(F.conv2d(features, kernel, padding=1), 0.2) * 2**0.5
    )


def test_zhang_first_layer_equals_a_convolution_of_the_full_hypercolumn():
    torch.manual_seed(0)
    model, m = Zhang(VggLayout(widths=(4, 4, 8, 8, 8)), 0.125), torch.rand(1, 3, 32, 32)
    torch.nn.init.normal_(model.head[0][0].weight)
    feature_maps = [
        F.interpolate(feature_map, 32, mode="bilinear") for feature_map in reversed(model.vgg(normalise_imagenet(m)))
    ]
    torch.testing.assert_close(torch.cat(model(m, m), 1), model.render(model.head(torch.cat([*feature_maps, m], 1))))


def test_the_context_changes_the_output_and_receives_gradient(tiny_data):
    task, batch = create_tiny_task("base", tiny_data, perceptual="none")
    m, _, _, c = task.resize_layers(batch)
    for norm in task.modules():
        norm.momentum = 1.0
    task.separate_layers(m, c)  # fixes the batch norm statistics, so that c then acts only through the modulation
    task.eval()
    t, r = task.separate_layers(m, c.requires_grad_())
    assert not torch.equal(r, task.separate_layers(m, c.flip(0))[1])
    (t[0].sum() + r[0].sum()).backward()
    assert c.grad[0].abs().sum() > 0
    assert c.grad[1].abs().sum() == 0


def test_context_ablations_do_not_use_the_samples_own_context(tiny_data):
    task, batch = create_tiny_task("base", tiny_data, perceptual="none", context="none")
    m, _, _, c = task.resize_layers(batch)
    assert torch.equal(task.eval().separate_layers(m, c)[0], task.separate_layers(m, m)[0])

    task, batch = create_tiny_task("base", tiny_data, perceptual="none", context="random")
    context_indices = tiny.decode_sample_indices({"c": task.resize_layers(batch)[3]})
    assert all(
        context_index != sample_index and context_index < 6
        for sample_index, context_index in zip(tiny.decode_sample_indices(batch), context_indices, strict=True)
    )


def test_validation_does_not_affect_the_next_training_loss(tiny_data):
    losses = []
    for validated in (False, True):
        task, batch = create_tiny_task("base", tiny_data, perceptual="none", context="random", context_dropout=0)
        if validated:
            task.eval().evaluate_batch({name: 1 - layer for name, layer in batch.items()})
        losses.append(sum_loss_terms(task.train()(batch, TrainingProgress(0, epoch=0))).item())
    assert losses[0] == losses[1]


def test_paper_presets_start_without_an_initial_estimate(tiny_data):
    for model in ("base", "upsampler", "vdesirr-style"):
        scores = []
        for preset in ({}, MODELS[model].load_task_type().paper_preset):
            task, batch = create_tiny_task(
                model, tiny_data, perceptual="none", **preset, **{"levels": 2} if model != "base" else {}
            )
            scores.append(task.evaluate_batch(batch).scores["psnr_t"].mean().item())
        assert scores[0] == pytest.approx(task.score_baseline(batch)["psnr_t"].mean().item(), abs=1)
        assert scores[1] < 12


@pytest.mark.parametrize(
    ("model", "overrides", "learning_rate", "step_count"),
    [
        ("base", {}, 5e-3, 10),
        ("zhang", {}, 5e-3, 30),
        ("dsrnet", {"width": 0.0625}, 1e-2, 10),
        ("corrn", {"size": 64}, 2e-2, 30),
        ("upsampler", {"levels": 2}, 2e-3, 45),
        ("upsampler", {"levels": 2, "masks": False}, 2e-3, 35),
        ("vdesirr-style", {"levels": 2}, 2e-3, 50),
    ],
)
def test_each_model_overfits_one_batch(model, overrides, learning_rate, step_count, tiny_vgg, tmp_path):
    data = tiny.write_dataset(tmp_path, train=(2,), sizes=(overrides.get("size", 32),))
    task, batch = create_tiny_task(model, data, perceptual=tiny_vgg, **overrides)
    optimiser = torch.optim.Adam(get_trainable_parameters(task.network), learning_rate, fused=True)
    initial_scores, losses = task.evaluate_batch(batch).scores, []
    for step in range(step_count):
        optimiser.zero_grad()
        loss = sum_loss_terms(task(batch, TrainingProgress(step, epoch=0)))
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    final_scores = task.evaluate_batch(batch).scores
    assert losses[-1] < 0.5 * losses[0]
    assert final_scores["psnr_t"].mean() > initial_scores["psnr_t"].mean()
