"""Lightning's callbacks, devices and checkpoints beside weights of 16 bits."""

import pytest
import torch
from cuda_helpers import pretend_gpus
from torch.optim.swa_utils import get_ema_multi_avg_fn

lightning, transformers = map(pytest.importorskip, ("lightning", "transformers"))
from lightning.pytorch import callbacks  # noqa: E402
from lightning_runs import Module, assert_same_weights, fit, make  # noqa: E402

from halfstep.integrations.lightning import HalfstepPrecision  # noqa: E402

X = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))
AVERAGES = {
    "ema": lambda: callbacks.EMAWeightAveraging(decay=0.99),
    "for lists": lambda: callbacks.WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.99)),
    "equal": callbacks.WeightAveraging,
}


class Regression(lightning.LightningModule):
    def __init__(self, dtype=torch.bfloat16):
        super().__init__()
        torch.manual_seed(1)
        self.layer = torch.nn.Linear(16, 64, bias=False).bfloat16().to(dtype)

    def training_step(self, batch):
        return (self.layer(X).float() - X.repeat(1, 4)).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


def averaged(module, arguments, name, path=None, steps=100):
    validating = {"limit_val_batches": 1, "val_check_interval": 2, "num_sanity_val_steps": 0}
    trainer = make(
        arguments, callbacks=[AVERAGES[name]()], max_steps=steps, max_epochs=9, **validating
    )
    trainer.fit(
        module, *map(torch.utils.data.DataLoader, (torch.zeros(50), torch.zeros(1))), ckpt_path=path
    )
    return module.layer.weight.detach().float() - Regression().layer.weight.detach().float()


@pytest.mark.filterwarnings("ignore:Upcast")
@pytest.mark.parametrize("weights", ["fp32", "bf16"])
@pytest.mark.parametrize("name", AVERAGES)
def test_an_average_follows_fp32s_through_validations(name, weights):
    expected = averaged(Regression(torch.float32), None, name)
    found = averaged(Regression(), {"weights": weights}, name)
    # Stochastic rounding adds noise to each weight, but an average that stalls falls short in all.
    assert (found * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.03)
    assert (found - expected).norm() < (0.25 if weights == "bf16" else 0.02) * expected.norm()


@pytest.mark.filterwarnings("ignore:Upcast")
@pytest.mark.parametrize("weights", ["fp32", "bf16"])
def test_an_average_resumes_exactly(weights, tmp_path):
    class Saving(Regression):
        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(tmp_path / f"{self.current_epoch}.ckpt")

    whole = averaged(Saving(), {"weights": weights}, "ema")
    assert torch.equal(
        averaged(Regression(), {"weights": weights}, "ema", tmp_path / "0.ckpt"), whole
    )


def test_state_of_another_dtype_than_the_weights_resumes_exactly(tmp_path):
    def module():
        return Module(optimizer=lambda p, lr: transformers.Adafactor(p, lr, relative_step=False))

    fit(module(), {"weights": "bf16"}, max_epochs=1).trainer.save_checkpoint(
        path := tmp_path / "1.ckpt"
    )
    assert_same_weights(
        fit(module(), {"weights": "bf16"}, path), fit(module(), {"weights": "bf16"})
    )


@pytest.mark.parametrize("weights", ["fp32", "bf16"])
def test_keywords_reach_the_optimizers_step_and_a_copy_that_it_lacks_stays_wide(weights):
    class Flagged(torch.optim.SGD):
        def step(self, closure=None, flag=False):
            self.flag = flag
            return super().step(closure)

    class Manual(Regression):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(super().training_step(batch))
            self.optimizers().step(flag=True)

        def configure_optimizers(self):
            return Flagged(self.layer.parameters())

    module = Manual(torch.float32)
    module.target = torch.nn.Linear(2, 2)
    assert fit(module, {"weights": weights}, max_steps=1).trainer.optimizers[0].flag
    assert module.target.weight.dtype is torch.float32


def test_the_backend_takes_the_gpu_that_lightning_chose(monkeypatch):
    pretend_gpus(monkeypatch, *["H100"] * 4)
    monkeypatch.setenv("LOCAL_RANK", "1")
    torch.cuda.set_device(torch.device("cuda", 3))
    assert HalfstepPrecision("cuda").runtime.device == torch.device("cuda", 3)
