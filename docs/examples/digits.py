"""A convolutional classifier on scikit-learn's digits, on any number of ranks."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import halfstep

rt = halfstep.Runtime("auto")
rt.seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
train, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [1500, 297])

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, stride=2, padding=1),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(32 * 4 * 4, 10),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
model, optimizer, train, test = rt.prepare(
    model, optimizer, DataLoader(train, 32, shuffle=True), DataLoader(test, 64)
)

for _ in range(5):
    for images, labels in train:
        rt.backward(nn.functional.cross_entropy(model(images), labels), weight=len(labels))
        optimizer.step()
        optimizer.zero_grad()

model.eval()
with torch.no_grad():
    hits = torch.cat([rt.gather_for_metrics(model(x).argmax(1) == y) for x, y in test])
rt.print(f"accuracy {hits.float().mean():.3f} on {len(hits)} images")
