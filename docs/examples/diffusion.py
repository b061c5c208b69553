"""Trains a small diffusion model on handwritten digits, and saves its average as a pipeline.

python diffusion.py --out runs/diffusion
"""

import argparse
from pathlib import Path

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

import halfstep

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, default="runs/diffusion")
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

rt = halfstep.Runtime("auto", max_grad_norm=1.0)
rt.seed(0, per_rank=True)
images = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 8 - 1
noising = DDPMScheduler(num_train_timesteps=100, beta_schedule="squaredcos_cap_v2")
unet = UNet2DModel(
    sample_size=8,
    in_channels=1,
    out_channels=1,
    layers_per_block=1,
    block_out_channels=(32, 32),
    down_block_types=("DownBlock2D",) * 2,
    up_block_types=("UpBlock2D",) * 2,
)
optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3)
unet, optimizer, loader = rt.prepare(unet, optimizer, DataLoader(images, 64, shuffle=True))
average = rt.average(unet)
rt.load(args.out / "checkpoints", missing_ok=True)

for epoch in range(loader.epoch, args.epochs):
    for clean in loader:
        noise = torch.randn_like(clean)
        times = torch.randint(len(noising), (len(clean),), device=rt.device)
        predicted = unet(noising.add_noise(clean, noise, times), times).sample
        rt.backward((predicted - noise).square().mean(), weight=len(clean))
        average.decay = min(0.999, (1 + optimizer.updates) / (10 + optimizer.updates))  # a warm-up
        optimizer.step()
        optimizer.zero_grad()
    rt.print(f"epoch {epoch + 1}: loss {optimizer.last_step.loss:.3f}")
    rt.save(args.out / "checkpoints", keep=1)

if rt.is_main:
    with average.applied():
        pipeline = DDPMPipeline(unet=unet, scheduler=noising)
        pipeline.save_pretrained(args.out / "pipeline")
        pipeline(num_inference_steps=len(noising)).images[0].save(args.out / "sample.png")
