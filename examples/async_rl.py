"""Asynchronous reinforcement learning: weights go out to generators, and rollouts come back.

    pip install 'shuffled[torch]' transformers
    shuffled serve &
    export SHUFFLED_REGISTRY=127.0.0.1:7733 SHUFFLED_NAMESPACE=run-1
    python examples/async_rl.py generate 0 &
    python examples/async_rl.py generate 1 &
    torchrun --standalone --nproc-per-node 2 examples/async_rl.py train

A tiny language model learns to count on from the digit in its prompt. The trainers keep float32
weights under FSDP2, and the generators sample in bfloat16.

Kill a generator or the trainers at any moment, and start them again, the trainers on 1, 2 or 4
ranks. Each prompt still counts once in the final model. A new run needs a new namespace.
"""

import sys
from concurrent import futures

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

import shuffled

GENERATORS = 2
STEPS, CHECKPOINT_EVERY = 40, 10
PROMPTS_PER_STEP = 4
PROMPTS = range(STEPS * PROMPTS_PER_STEP)
SAMPLES, LENGTH, DIGITS = 32, 3, 5  # The rollout of a prompt has so many answers of this length.
CAPACITY = 2 * PROMPTS_PER_STEP  # The generators run at most so many rollouts ahead.
STALENESS = 4  # A rollout of weights that are more steps old than this is sampled again.


def new_model(dtype):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=DIGITS, num_hidden_layers=1, eos_token_id=None, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


def log_probabilities(model, tokens):
    logits = model(tokens[:, :-1], use_cache=False).logits.float()
    return logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1)


@torch.no_grad()
def sample(model, prompt):
    torch.manual_seed(prompt)
    tokens = torch.full((SAMPLES, 1), prompt % DIGITS)
    tokens = model.generate(tokens, do_sample=True, max_new_tokens=LENGTH)
    rewards = (tokens.diff() % DIGITS == 1).float().mean(1)
    return {"tokens": tokens, "rewards": rewards, "logp": log_probabilities(model, tokens)}


def generate(index):
    model, prompts = new_model(torch.bfloat16).eval(), PROMPTS[index::GENERATORS]
    with futures.ThreadPoolExecutor(1) as pool, shuffled.connect() as client:
        policy, rollouts = client.weights("policy"), client.queue("rollouts", capacity=CAPACITY)
        # The newest version has a lower number than the last one if the trainers went back.
        while (version := policy.load(into=model)[0]) < STEPS:
            print(f"generator {index} has version {version}", flush=True)
            newer = pool.submit(policy.prefetch, after=version)
            while not newer.done():
                # The queue knows what is left to do, also after a restart or a discard.
                if left := rollouts.missing(prompts):
                    rollouts.put(sample(model, left[0]), key=left[0], version=version)
                else:
                    futures.wait([newer], timeout=1)
            newer.result()


def learn(model, optimizer, items):
    """Take a step of GRPO, and return the mean reward of this rank's rollouts."""
    batch = {name: torch.cat([item.value[name] for item in items]) for name in items[0].value}
    rewards = batch["rewards"].view(-1, SAMPLES)
    advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)
    ratios = (log_probabilities(model, batch["tokens"]) - batch["logp"]).exp()
    optimizer.zero_grad()
    (-torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()).backward()
    optimizer.step()
    return rewards.mean()


def train():
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    place = {"rank": rank, "world_size": world_size}
    torch.manual_seed(0)
    model = new_model(torch.float32)
    fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    with shuffled.torch.init() as client:
        policy, checkpoints = client.weights("policy"), client.weights("checkpoints")
        rollouts = client.queue("rollouts", capacity=CAPACITY)
        batches, done = rollouts.loader(PROMPTS_PER_STEP // world_size, **place), 0

        def state():
            weights, moments = get_state_dict(model, optimizer)
            return {"model": weights, "optimizer": moments, "loader": batches.state_dict()}

        if checkpoints.versions():
            done, saved = checkpoints.load(into=state())
            set_state_dict(
                model,
                optimizer,
                model_state_dict=saved["model"],
                optim_state_dict=saved["optimizer"],
            )
            batches.load_state_dict(saved["loader"])
        # This takes the generators back to the checkpoint, and drops what they sampled beyond it.
        policy.publish(done, model, dtype=torch.bfloat16, **place)
        rollouts.discard(after=done)

        for step, items in zip(range(done + 1, STEPS + 1), batches, strict=False):
            reward = learn(model, optimizer, items)
            policy.publish(step, model, dtype=torch.bfloat16, **place)
            rollouts.discard(before=step - STALENESS)
            if step % CHECKPOINT_EVERY == 0:
                checkpoints.publish(step, checkpoint := state(), **place)
                dist.barrier()  # The checkpoint counts once every rank has stored its part.
                if rank == 0:
                    rollouts.commit(checkpoint["loader"])
            if rank == 0:
                print(f"step {step}: reward {reward:.2f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    train() if sys.argv[1] == "train" else generate(int(sys.argv[2]))
