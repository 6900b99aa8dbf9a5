"""One rank of `chat_ranks.py FOLDER`.

It runs the example on a tiny model, from the start and from the checkpoint after the first epoch.
For each batch it notes the conversations, the loss, and their loss when each is run alone.
"""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoTokenizer, LlamaForCausalLM

from tests.examples.support import CHAT_FILES, CHAT_MODEL

folder, rank = Path(sys.argv[1]), os.environ["RANK"]
(model := folder / f"model-{rank}").mkdir()
for name in CHAT_FILES:
    shutil.copy(hf_hub_download(CHAT_MODEL, name), model)
sizes = {"hidden_size": 12, "intermediate_size": 12, "head_dim": 4, "num_hidden_layers": 2}
sizes |= {"num_attention_heads": 3, "num_key_value_heads": 1, "initializer_range": 0.5}
torch.manual_seed(0)
LlamaForCausalLM(AutoConfig.from_pretrained(model, **sizes)).save_pretrained(model)
tokenizer = AutoTokenizer.from_pretrained(model)
runs = []


def conversations_in(batch):
    """Yield the tokens and the labels of each. Padding has no labels, and nor has a repeat."""
    cuts = (batch["position_ids"].reshape(-1) == 0).nonzero().reshape(-1)[1:]
    parts = (batch[name].reshape(-1).tensor_split(cuts) for name in ("input_ids", "labels"))
    yield from ((ids, labels) for ids, labels in zip(*parts, strict=True) if labels.max() >= 0)


@torch.no_grad()
def note(module, arguments, batch, output):
    if not isinstance(module, LlamaForCausalLM):
        return
    step = {"is_training": module.training, "texts": [], "answers": [], "alone": 0, "labels": 0}
    for ids, labels in conversations_in(batch):
        step["texts"].append(tokenizer.decode(ids))
        step["answers"].append(tokenizer.decode(labels[labels >= 0]))
        step["alone"] += module.forward(
            ids[None], labels=labels[None], num_items_in_batch=1
        ).loss.item()
        step["labels"] += int((labels >= 0).sum())
    step["packed"] = float(output.loss * batch["num_items_in_batch"])
    runs[-1].append(step)


torch.nn.modules.module.register_module_forward_hook(note, with_kwargs=True)
example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "chat.py"))
flags = f"{folder}/chats --model {model} --length 192 --batch 2 --epochs 2"
runs.append([])
example["main"](f"{flags} --out {folder}/out".split())
torch.distributed.barrier()
first = min((folder / "out").glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
runs.append([])
example["main"](f"{flags} --out {folder}/again --resume {first}".split())
(folder / f"runs-{rank}.json").write_text(json.dumps(runs))
