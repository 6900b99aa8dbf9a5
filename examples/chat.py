"""Fine-tunes a chat model on conversations, some of which call tools.

    torchrun --standalone --nproc-per-node 2 examples/chat.py chats/ --out run

`chats/train/` and `chats/validation/` hold JSON Lines with a list of `messages` in each line. The
model learns only what the assistant says. Conversations are packed whole, and none sees another.
Pass a checkpoint in `run/` as `--resume`, and the training goes on at the exact row.
"""

import argparse
import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import shuffled


def encode(tokenizer, messages):
    """Apply the chat template. Return the tokens, and labels that are -100 outside the answers."""
    ids, labels, turns = [], [], []
    for message in messages:
        # SmolLM2's template has no place for tool calls, so they go into the text.
        calls = [call["function"] for call in message.get("tool_calls") or []]
        text = f"<tool_call>{json.dumps(calls)}</tool_call>" if calls else ""
        turns.append({"role": message["role"], "content": (message.get("content") or "") + text})
        if message["role"] == "assistant":
            prompt = tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True)
            ids, start = tokenizer.apply_chat_template(turns)["input_ids"], len(prompt["input_ids"])
            labels += [-100] * (start - len(labels)) + ids[start:]
    return ids, labels


def feed(trainer, client, tokenizer, arguments):
    def prepare(table):
        rows = [encode(tokenizer, messages) for messages in table["messages"].to_pylist()]
        columns = {"input_ids": [ids for ids, _ in rows], "labels": [labels for _, labels in rows]}
        return shuffled.pack(columns, arguments.length, whole=True, positions=True)

    def batches(split):
        dataset = client.dataset_from_files(split, f"{arguments.files}/{split}", prepare=prepare)
        return shuffled.torch.DataLoader(dataset, arguments.batch, seed=7)

    # For packed rows, this also turns off use_cache, under which conversations see each other.
    shuffled.torch.feed_trainer(trainer, batches("train"), batches("validation"))


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", help="a folder or a URL with the folders train and validation")
    parser.add_argument("--out", required=True, help="the folder for checkpoints")
    parser.add_argument("--resume", help="a checkpoint")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=2048, help="the tokens in a row")
    parser.add_argument("--batch", type=int, default=2, help="the rows of one rank in a step")
    parser.add_argument("--epochs", type=int, default=2)
    arguments = parser.parse_args(command_line)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    settings = TrainingArguments(
        arguments.out,
        num_train_epochs=arguments.epochs,
        eval_strategy="epoch",
        save_strategy="epoch",
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    trainer = Trainer(model, settings, eval_dataset=[])  # It insists on one, which is not used.
    with shuffled.torch.init() as client:
        feed(trainer, client, tokenizer, arguments)
        trainer.train(resume_from_checkpoint=arguments.resume)


if __name__ == "__main__":
    main()
