import torch
from planted import BATCH, Model, Rows, publish
from transformers import Trainer, TrainingArguments


def build(kind=Trainer, folder="out"):
    torch.manual_seed(0)
    arguments = TrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=2,
        dataloader_num_workers=1,
        eval_strategy="epoch",
        logging_steps=2,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    return kind(Model(), arguments, train_dataset=Rows(), eval_dataset=Rows(3, 0))


def train(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    publish(train(build()))
