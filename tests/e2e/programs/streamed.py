"""Narrow diffusion models whose weights, gradients and state all stream through the card, trained for 20 steps."""

import io
import warnings
from unittest import mock

import cases
import torch
from comparing import fix, same
from diffusers import FluxTransformer2DModel, UNet2DConditionModel
from diffusers.training_utils import EMAModel
from oomless.residency import host_memory
from torch import nn

STEPS, OVERFLOW_AT, RESUME_AT = 20, 5, 12
STREAM = (
    fix("offload_module", "Root", all_parameters=True, gradients=True, read_only=True, from_start=True, min_bytes=1,
        block_bytes=4096),
    fix("offload_optimizer", group_bytes=2**16),
)  # fmt: skip


def noise(*shape):
    return torch.randn(shape, device="cuda")


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.unet = UNet2DConditionModel(
            block_out_channels=(4, 8),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D"),
            mid_block_type=None,
            layers_per_block=1,
            norm_num_groups=2,
            cross_attention_dim=8,
            attention_head_dim=1,
            use_linear_projection=True,
        )

    def forward(self, x):
        return self.unet(x, torch.tensor([3], device="cuda"), noise(1, 3, 8)).sample


class Flux(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = FluxTransformer2DModel(
            in_channels=4,
            num_layers=1,
            num_single_layers=2,
            attention_head_dim=8,
            num_attention_heads=1,
            joint_attention_dim=8,
            pooled_projection_dim=8,
            axes_dims_rope=(2, 2, 4),
        )
        first, second = self.transformer.single_transformer_blocks
        second.proj_mlp.weight = first.proj_mlp.weight
        self.transformer.enable_gradient_checkpointing()

    def forward(self, x):
        positions = {"img_ids": noise(16, 3), "txt_ids": noise(3, 3)}
        return self.transformer(x.flatten(2).mT, noise(1, 3, 8), noise(1, 8), noise(1), **positions).sample


def training(kind, batches_per_step, half):
    def train(root):
        model = root(net=kind()).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scaler, average = torch.amp.GradScaler(init_scale=64), EMAModel(model.parameters())
        scales = []
        for step in range(STEPS):
            for _ in range(batches_per_step):
                with torch.autocast("cuda", torch.bfloat16, enabled=half):
                    loss = model(noise(1, 4, 4, 4)).float().square().mean()
                scaler.scale(loss * (float("inf") if step == OVERFLOW_AT else 1)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            average.step(model.parameters())
            scales.append(scaler.get_scale())
            if step == RESUME_AT:
                file = io.BytesIO()
                torch.save([model.state_dict(), optimizer.state_dict()], file)
                file.seek(0)
                for owner, state in zip((model, optimizer), torch.load(file)):
                    owner.load_state_dict(state)
        assert scales[OVERFLOW_AT] < scales[OVERFLOW_AT - 1]
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        return model.state_dict(), optimizer.state_dict()["state"], average.shadow_params, scales

    return train


def case_a_unet_under_autocast_with_accumulation_and_an_average():
    average = fix("offload_tensors", "training_utils.py", code="self.shadow_params = [p.clone()", min_bytes=1)
    outcome = same(
        training(Denoiser, 2, half=True),
        *STREAM,
        average,
        fix("recompute", "Root.net.unet.{down_blocks.1,up_blocks.{0..1}}"),
    )
    assert (outcome.acted, outcome.gave_way) == ({one[0] for one in STREAM} | {"offload_tensors", "recompute"}, {})


def case_a_transformer_with_tied_weights_and_its_own_checkpointing():
    outcome = same(training(Flux, 1, half=False), *STREAM)
    assert (outcome.acted, outcome.gave_way) == ({one[0] for one in STREAM}, {})


def case_a_transformer_whose_state_waits_on_disk():
    on_disk = fix("offload_optimizer", group_bytes=2**12, disk=".", disk_share=0.9, min_bytes=1)
    outcome = same(training(Flux, 1, half=False), STREAM[0], on_disk)
    assert outcome.acted == {one[0] for one in STREAM}


def case_gradients_are_pinned_anew_after_a_save_but_not_after_each_look_at_the_state():
    def pins(looks_at):
        def train(root):
            model = root(net=nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4)))).cuda()
            optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []
            for step in range(8):
                model(noise(2, 8)).square().mean().backward()
                optimizer.step()
                if step == 1:
                    kept.append(model.net[0].weight.grad)
                optimizer.zero_grad()
                if step in looks_at:
                    model.state_dict()
            return model.state_dict(), kept

        allocate = host_memory.HostMemory.allocate
        with mock.patch.object(host_memory.HostMemory, "allocate", autospec=True, side_effect=allocate) as spy:
            same(train, STREAM[0])
        return spy.call_count

    never = pins(())
    assert (pins((2, 5)), pins(range(2, 8))) == (never + 8, never + 4)


def case_a_host_that_pins_only_the_weights_and_gradients():
    class Scarce:
        """The driver, with a limit."""

        def __init__(self):
            self.left, self.driver = room, load_driver()
            self.cuMemFreeHost = self.driver.cuMemFreeHost

        def cuMemHostAlloc(self, pointer, count, flags):
            self.left -= count.value
            return self.left < 0 or self.driver.cuMemHostAlloc(pointer, count, flags)

    def train(root):
        model = root(net=nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(16)))).cuda()
        optimizer, before = torch.optim.AdamW(model.parameters()), torch.cuda.memory_allocated()
        for step in range(4):
            output = model(noise(2048 if step > 1 else 1, 64))
            on_card.append(torch.cuda.memory_allocated() - before)
            output.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), optimizer.state_dict()["state"]

    layer, on_card, load_driver = 64 * 64 * 4, [], host_memory._load_driver
    room = 40 * layer
    activations = fix("offload_activations", "Root", min_bytes=2**19, window=2**19)
    with mock.patch.object(host_memory, "_load_driver", Scarce):
        outcome = same(train, STREAM[0], fix("offload_optimizer", group_bytes=1, min_bytes=1), activations)
    assert {event.fix for event in outcome.events if "ordinary memory" in event.reason} == {
        activations[0],
        STREAM[1][0],
    }
    plain, planned = on_card[:4], on_card[4:]
    assert planned[1] - planned[0] <= 2 * layer < (plain[1] - plain[0]) / 8 and planned[3] < plain[3] / 3


warnings.simplefilter("ignore")
torch.set_num_threads(1)
cases.run(globals())
