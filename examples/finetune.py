"""Fine-tunes a language model with Hugging Face's Trainer, with Lightning or with Accelerate.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py trainer corpus/ --out run

The files need the column `text`. Pass any checkpoint in `run/` as `--resume`, and the training goes
on at the exact row. The lines that each framework needs for that are marked.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shuffled

RATE = 5e-5


def load_batches(client, arguments, device=None):
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    def prepare(table):
        tokens = tokenizer(table["text"].to_pylist())["input_ids"]
        return shuffled.pack(tokens, arguments.length, separator=tokenizer.eos_token_id)

    dataset = client.dataset_from_files("text", arguments.files, columns=["text"], prepare=prepare)
    return shuffled.torch.DataLoader(dataset, arguments.batch, seed=7, device=device)


def with_trainer(model, arguments):
    from transformers import Trainer, TrainingArguments

    settings = TrainingArguments(
        arguments.out,
        num_train_epochs=arguments.epochs,
        learning_rate=RATE,
        save_steps=arguments.save_every,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    with shuffled.torch.init() as client:
        trainer = Trainer(model, settings)
        shuffled.torch.feed_trainer(trainer, load_batches(client, arguments))  # for Trainer
        trainer.train(resume_from_checkpoint=arguments.resume)


def with_lightning(model, arguments):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def setup(self, stage):
            self.client = shuffled.torch.init()  # here, Lightning has formed the job
            self.batches = load_batches(self.client, arguments)

        def train_dataloader(self):
            return self.batches

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=RATE)

        def teardown(self, stage):
            self.client.close()

    every = arguments.save_every
    callbacks = [
        shuffled.torch.lightning_callback(),  # for Lightning
        ModelCheckpoint(arguments.out, "{step}", save_top_k=-1, every_n_train_steps=every),
        ModelCheckpoint(arguments.out, "{epoch}", save_top_k=-1),
    ]
    trainer = lightning.Trainer(
        devices=arguments.devices, max_epochs=arguments.epochs, callbacks=callbacks, logger=False
    )
    trainer.fit(Module(), ckpt_path=arguments.resume)


def with_accelerate(model, arguments):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=RATE))
    with shuffled.torch.init() as client:
        batches = load_batches(client, arguments, accelerator.device)  # for Accelerate
        accelerator.register_for_checkpointing(batches)  # for Accelerate
        if arguments.resume:
            accelerator.load_state(arguments.resume)
        for _ in range(batches.current_epoch, arguments.epochs):  # for Accelerate
            for batch in batches:
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
                step = int(next(iter(optimizer.state.values()))["step"])
                if step % arguments.save_every == 0:
                    accelerator.save_state(Path(arguments.out, f"step-{step}"))


FRAMEWORKS = {"trainer": with_trainer, "lightning": with_lightning, "accelerate": with_accelerate}


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument("files")
    parser.add_argument("--out", required=True, help="the folder for checkpoints")
    parser.add_argument("--resume", help="a checkpoint")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--length", type=int, default=128, help="the tokens in a row")
    parser.add_argument("--batch", type=int, default=4, help="the rows of one rank in a step")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--devices", type=int, default=2, help="Lightning's ranks on this host")
    arguments = parser.parse_args(command_line)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).train()
    FRAMEWORKS[arguments.framework](model, arguments)


if __name__ == "__main__":
    main()
