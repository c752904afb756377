import argparse

import torch
from planted import BATCH, Model, Rows, publish
from torch.utils.data import DataLoader


def loader_of(rows, **settings):
    return DataLoader(rows, BATCH, **settings)


def graphed(model, device):
    x, labels = torch.rand(BATCH, 8, device=device), torch.rand(BATCH, 1, device=device)
    return torch.cuda.make_graphed_callables(model, (x, labels))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--mode", choices=["eager", "compile", "graphs"], default="eager")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model, rows, losses = Model().to(device), Rows(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    forward = torch.compile(model) if args.mode == "compile" else model
    forward = graphed(model, device) if args.mode == "graphs" else forward
    validation = loader_of(Rows(3, 0))
    for _ in range(2):
        for batch in loader_of(rows, shuffle=True, num_workers=1):
            loss = forward(batch["x"].to(device), batch["labels"].to(device))["loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        losses += [batch["x"].to(device).sum() for batch in validation]
    publish(losses)


if __name__ == "__main__":
    main()
