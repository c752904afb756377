import torch
from accelerate import Accelerator
from planted import BATCH, Model, Rows, publish
from torch.utils.data import DataLoader


def train(adapt=lambda loader: loader):
    torch.manual_seed(0)
    accelerator, model, losses = Accelerator(gradient_accumulation_steps=3), Model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    training = DataLoader(Rows(), BATCH, shuffle=True, num_workers=1)
    model, optimizer, training = accelerator.prepare(model, optimizer, training)
    training = adapt(training)
    for _ in range(2):
        for batch in training:
            with accelerator.accumulate(model):
                loss = model(**batch)["loss"]
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            losses += [loss.item(), accelerator.sync_gradients]
    return losses


if __name__ == "__main__":
    publish(train())
