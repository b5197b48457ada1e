"""Training libraries drive the loop, while weights, gradients and state stream through the card."""

import logging
import tempfile
import warnings

import accelerate
import cases
import lightning
import peft
import torch
import transformers
from comparing import fix, same
from timm.utils import ModelEmaV3
from torch import nn

WIDTH = 8
WEIGHTS = fix(
    "offload_module", "Root", all_parameters=True, gradients=True, read_only=True, min_bytes=1, block_bytes=600
)
STATE = fix("offload_optimizer", group_bytes=300)
STATE_ON_DISK = fix("offload_optimizer", group_bytes=300, disk=".", min_bytes=1)


def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.Tanh()) for _ in range(3)))


def samples():
    return list(torch.randn(12, WIDTH))


def streams(train, root="Root"):
    """With the state in host memory, and on disk."""
    for state in (STATE, STATE_ON_DISK):
        weights = (WEIGHTS[0], root, WEIGHTS[2])
        outcome = same(train, weights, state, fix("recompute", f"{root}.body.{{0..1}}"))
        assert outcome.acted == {"offload_module", "offload_optimizer", "recompute"}, outcome.acted


class Lit(lightning.LightningModule):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def training_step(self, batch):
        return self.body(batch).float().square().mean()

    def validation_step(self, batch):
        self.log("error", self.body(batch).float().abs().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def with_lightning(precision, callbacks=list):
    def train(root):
        model = type(type(root()).__name__, (Lit,), {})(layers())
        loader = torch.utils.data.DataLoader(samples(), batch_size=2)
        with tempfile.TemporaryDirectory(dir=".") as folder:
            for epochs, resume in ((1, None), (2, "last")):
                saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, save_last=True)
                trainer = lightning.Trainer(
                    devices=1,
                    precision=precision,
                    accumulate_grad_batches=2,
                    gradient_clip_val=0.1,
                    max_epochs=epochs,
                    limit_val_batches=1,
                    callbacks=[saver, *callbacks()],
                    logger=False,
                    enable_progress_bar=False,
                    enable_model_summary=False,
                )
                trainer.fit(model, loader, loader, ckpt_path=resume)
            saved = torch.load(saver.last_model_path)
        return [model.state_dict(), saved["state_dict"], on_cpu(saved["optimizer_states"][0]["state"])]

    streams(train)


def on_cpu(state):
    """State on disk is saved as CPU tensors."""
    return [[value.cpu() for value in part.values()] for part in state.values()]


def case_lightning_passes_a_closure():
    with_lightning("32-true")


def case_lightning_with_a_loss_scaler():
    with_lightning("16-mixed")


def case_lightning_with_an_average():
    with_lightning("bf16-mixed", lambda: [lightning.pytorch.callbacks.WeightAveraging()])


class Regression(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return {"loss": self.body(x).float().square().mean()}


def with_trainer(**options):
    def train(root):
        model = type(type(root()).__name__, (Regression,), {})(layers())
        data = [{"x": sample} for sample in samples()]
        with tempfile.TemporaryDirectory(dir=".") as folder:
            for steps in (2, 4):
                settings = transformers.TrainingArguments(
                    folder,
                    per_device_train_batch_size=2,
                    gradient_accumulation_steps=2,
                    learning_rate=0.01,
                    max_grad_norm=0.1,
                    max_steps=steps,
                    save_steps=2,
                    disable_tqdm=True,
                    report_to=[],
                    **options,
                )
                settings._n_gpu = 1
                trainer = transformers.Trainer(model, settings, train_dataset=data)
                trainer.train(resume_from_checkpoint=steps > 2)
        return [model.state_dict(), on_cpu(trainer.optimizer.state_dict()["state"])]

    streams(train)


def case_transformers_with_its_default_optimizer():
    with_trainer(bf16=True)


def case_transformers_with_a_loss_scaler():
    with_trainer(fp16=True)


def case_accelerate_with_adapters_and_averages():
    def train(root):
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator = accelerate.Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2)
        adapters = peft.LoraConfig(r=2, target_modules=r"body\.\d\.0", init_lora_weights=False)
        model = peft.inject_adapter_in_model(adapters, root(body=layers()))
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        averages = ModelEmaV3(model.cuda(), 0.5), torch.optim.swa_utils.AveragedModel(model)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(trained, 0.01))
        with tempfile.TemporaryDirectory(dir=".") as folder:
            for number, sample in enumerate(samples()):
                with accelerator.accumulate(model):
                    accelerator.backward(model(sample.cuda()).square().mean())
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(trained, 0.1)
                    optimizer.step()
                    optimizer.zero_grad()
                averages[0].update(model)
                averages[1].update_parameters(model)
                if number in (3, 7):
                    (accelerator.save_state if number == 3 else accelerator.load_state)(folder)
        return [one.state_dict() for one in (model, *averages)]

    streams(train)


warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
torch.set_num_threads(1)
cases.run(globals())
