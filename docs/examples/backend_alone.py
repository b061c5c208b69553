"""Your own loop, with a backend for the device, autocast and the scaler, and no Runtime."""

import torch

import halfstep

torch.manual_seed(0)
backend = halfstep.get_backend("auto", precision="fp16")
scaler = backend.make_scaler()
model = backend.place(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = backend.transfer(torch.randn(256, 8))
y = x.sum(dim=1, keepdim=True)

for _ in range(60):
    optimizer.zero_grad()
    with backend.autocast():
        loss = (model(x) - y).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    backend.flush()  # nothing on an eager device; ends the graph on a lazy one

print(f"loss {backend.collectives.all_reduce(loss.detach(), 'mean').item():.5f}")
