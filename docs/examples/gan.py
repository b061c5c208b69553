"""A GAN in fp16, with two optimizers and one loss scale. It learns a cloud around (2, -1)."""

import torch
from torch import nn
from torch.nn.functional import softplus

import halfstep

rt = halfstep.Runtime("auto", precision="fp16")
rt.seed(0, per_rank=True)
generator = nn.Sequential(nn.Linear(4, 32), nn.LeakyReLU(), nn.Linear(32, 2))
critic = nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(), nn.Linear(32, 1))
generator, critic, generator_optimizer, critic_optimizer = rt.prepare(
    generator,
    critic,
    torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.9)),
    torch.optim.Adam(critic.parameters(), lr=4e-3, betas=(0.5, 0.9)),
)

for _ in range(500):
    real = (torch.randn(128, 2) * 0.5 + torch.tensor([2.0, -1.0])).to(rt.device)
    fake = generator(torch.randn(128, 4, device=rt.device))

    critic_optimizer.zero_grad()
    rt.backward(softplus(-critic(real)).mean())
    rt.backward(softplus(critic(fake.detach())).mean())  # adds up, as in plain PyTorch
    critic_optimizer.step()

    generator_optimizer.zero_grad()
    rt.backward(softplus(-critic(fake)).mean())
    generator_optimizer.step()

x, y = generator(torch.randn(2000, 4, device=rt.device)).mean(dim=0).tolist()
rt.print(f"the generated cloud's centre: {x:.2f} {y:.2f}")
