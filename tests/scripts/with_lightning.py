import lightning
import torch
from planted import BATCH, Model, Rows, publish
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = Model(), []

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.losses.append(self.model(**batch)["loss"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def train(adapt=lambda loader: loader, **settings):
    torch.manual_seed(0)
    module = Module()
    training = DataLoader(Rows(), BATCH, shuffle=True, num_workers=1)
    validation = DataLoader(Rows(3, 0), BATCH)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(**{"max_epochs": 2, "devices": 1, **quiet, **settings})
    trainer.fit(module, adapt(training), validation)
    return module.losses


if __name__ == "__main__":
    publish(train())
