"""`examples/chat.py` on two ranks, with SmolLM2's tokenizer, chat template and architecture."""

from tests.engines.support import need

need("torch", "tokenizers")

import json
import subprocess
from importlib.util import find_spec

import pytest

if not all(map(find_spec, ["accelerate", "torch", "transformers"])):
    pytest.skip("needs Accelerate and Transformers", allow_module_level=True)

from tests.engines.torch.launch import reports
from tests.examples.support import texts, torchrun
from tests.loader.corpora import write_jsonl

pytestmark = [pytest.mark.timeout(400), pytest.mark.filterwarnings("ignore")]

SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
CALLS = [
    {"name": "weather", "arguments": {"city": "Oslo"}},
    {"name": "add", "arguments": {"a": 1, "b": 2.5}},
    {"name": "weather", "arguments": {"city": ["Rome"], "days": 2}},
]


def conversations(count, seed):
    """Return the messages of each conversation. Only the last three call a tool."""
    chats = []
    for number, text in enumerate(texts(count, seed)):
        chat = [{"role": "user", "content": f"Question {number}: {text[:60]}"}]
        if number >= count - len(CALLS):
            call = {"type": "function", "function": CALLS[number - count]}
            chat += [{"role": "assistant", "content": None, "tool_calls": [call]}]
            chat += [{"role": "tool", "content": "3.5"}]
        chats.append([*chat, {"role": "assistant", "content": text[-40:].strip()}])
    return chats


def rendered(chat):
    """Return the text that the model must see, and the part of it that it must learn."""
    text, answers = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n", ""
    for message in chat:
        calls = json.dumps([call["function"] for call in message.get("tool_calls", [])])
        said = (message["content"] or f"<tool_call>{calls}</tool_call>") + "<|im_end|>\n"
        text += f"<|im_start|>{message['role']}\n{said}"
        answers += said if message["role"] == "assistant" else ""
    return text, answers


SPLITS = {"train": conversations(20, seed=1), "validation": conversations(10, seed=2)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    for split, chats in SPLITS.items():
        for name, some in (("a", chats[:-5]), ("b", chats[-5:])):
            rows = [{"messages": chat} for chat in some]
            write_jsonl(folder / "chats" / split / f"{name}.jsonl", rows)
    done = subprocess.run(
        **torchrun(2, "tests/examples/chat_ranks.py", folder), capture_output=True
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return folder


def steps_of(folder, is_training):
    """Return the first run's batches of both ranks, for each of the two epochs."""
    ranks = [
        [s for s in run if s["is_training"] == is_training] for run, _ in reports(folder, "runs")
    ]
    (first, second), half = ranks, len(ranks[0]) // 2
    return first[:half] + second[:half], first[half:] + second[half:]


@pytest.mark.parametrize("split", SPLITS)
def test_each_epoch_has_each_conversation_once_whole_and_with_its_prompts_masked(folder, split):
    for steps in steps_of(folder, split == "train"):
        seen = [pair for step in steps for pair in zip(step["texts"], step["answers"], strict=True)]
        assert sorted(seen) == sorted(map(rendered, SPLITS[split]))
        assert max(len(step["texts"]) for step in steps) > 2  # A batch has two rows.


def test_the_loss_on_a_packed_batch_is_that_of_its_conversations_one_by_one(folder):
    for steps in (*steps_of(folder, True), *steps_of(folder, False)):
        assert [s["packed"] for s in steps] == pytest.approx([s["alone"] for s in steps], rel=1e-5)


def test_the_reported_loss_is_the_mean_over_all_answers(folder):
    states = [json.loads(path.read_text()) for path in folder.glob("out/*/trainer_state.json")]
    history = max(states, key=lambda state: state["global_step"])["log_history"]
    means = [
        sum(step["alone"] for step in steps) / sum(step["labels"] for step in steps)
        for steps in steps_of(folder, False)
    ]
    assert [e["eval_loss"] for e in history if "eval_loss" in e] == pytest.approx(means, rel=1e-5)


def test_a_resumed_run_gets_the_batches_of_the_second_epoch(folder):
    for whole, resumed in reports(folder, "runs"):
        assert [s["texts"] for s in resumed] == [s["texts"] for s in whole[len(whole) // 2 :]]
