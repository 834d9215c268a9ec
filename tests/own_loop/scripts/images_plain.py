"""A small convolutional net, with augmentation in two workers, epochs and a scheduler."""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Pictures(Dataset):
    def __init__(self, folder, augment):
        self.files, self.augment = sorted(Path(folder).glob("*/*.png")), augment
        self.classes = sorted({file.parent.name for file in self.files})

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        pixels = torch.from_numpy(np.array(Image.open(file).convert("RGB"))).permute(2, 0, 1) / 255
        if self.augment:
            pixels = pixels.flip(2) if random.random() < 0.5 else pixels
            pixels = pixels.roll(np.random.randint(-2, 3, 2).tolist(), (1, 2)) + 0.02 * torch.randn(pixels.shape)
        return pixels, self.classes.index(file.parent.name)


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", required=True, help="a folder for each class")
    parser.add_argument("--out", default="out")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--every", type=int, default=500)
    args = parser.parse_args()

    accelerator = Accelerator()
    set_seed(0)
    data = Pictures(args.data, augment=True)
    loader = DataLoader(data, args.batch_size, shuffle=True, num_workers=2)
    val_loader = DataLoader(Pictures(args.data, augment=False), args.batch_size)
    layers = [block(3, args.width), block(args.width, args.width), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(args.width, len(data.classes)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    model, optimizer, loader, val_loader = accelerator.prepare(model, optimizer, loader, val_loader)

    for epoch in range(args.epochs):
        model.train()
        for pixels, labels in loader:
            optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(model(pixels), labels))
            optimizer.step()
        scheduler.step()
        model.eval()
        with torch.no_grad():
            right = [accelerator.gather_for_metrics(model(pixels).argmax(1) == labels) for pixels, labels in val_loader]
        accelerator.print(f"epoch {epoch}: accuracy {torch.cat(right).float().mean():.3f}")
    accelerator.save_model(model, args.out)


if __name__ == "__main__":
    main()
