"""One rank of `finetune_ranks.py FRAMEWORK FOLDER CHECKPOINT...`.

It runs the example once from the start and once from each checkpoint, and notes the model's inputs.
"""

import json
import os
import runpy
import sys
from pathlib import Path

import torch
from transformers import GPT2LMHeadModel

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune.py"))
framework, folder, checkpoints = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
runs = []


def note(module, arguments, keywords, output):
    if isinstance(module, GPT2LMHeadModel):
        runs[-1].append(keywords["input_ids"].tolist())


torch.nn.modules.module.register_module_forward_hook(note, with_kwargs=True)
flags = f"--model {folder}/model --length 10 --batch 2 --epochs 3 --save-every 2"
for checkpoint in [None, *checkpoints]:
    runs.append([])
    resume = f"--resume {folder}/out-1/{checkpoint}" if checkpoint else ""
    out = f"--out {folder}/out-{len(runs)}"
    example["main"](f"{framework} {folder}/corpus {flags} {out} {resume}".split())
    torch.distributed.barrier()
(folder / f"runs-{os.environ['RANK']}.json").write_text(json.dumps(runs))
