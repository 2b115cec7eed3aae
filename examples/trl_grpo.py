"""GRPO in TRL on a game of two turns, with rollouts from Endstop: python trl_grpo.py FOLDER

The model picks a box, is told what it holds, and must say what it found, in four tokens a turn.
One step's rollouts and weights are left in FOLDER, for `endstop audit`.
"""

import json
import random
import re
import sys
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from endstop import LLM
from endstop.integrations.trl import rollout_func

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOXES = ["red", "blue", "green", "black"]
THINGS = ["key", "coin", "map", "ring", "book", "pen", "hat", "ball", "shell", "candle"]


def task(boxes):
    question = {"role": "user", "content": "Open one box: {} or {}?".format(*boxes)}
    return {"prompt": [{"role": "system", "content": "Be brief."}, question]}


def words(message):
    return set(re.findall(r"\w+", message["content"].lower()))


def environment(transcript, state):
    """Answers each of the model's turns, and ends the game with None."""
    said = words(transcript[-1])
    if "thing" in state:
        state["found"] = said & set(THINGS) == {state["thing"]}
        return None
    picked = said & set(BOXES)
    state["picked"] = len(picked) == 1 and picked <= words(transcript[1])
    state["thing"] = random.choice(THINGS)
    return f"{'It' if state['picked'] else 'One'} holds a {state['thing']}. What did you find?"


def reward(env_state, **_):
    return [(state["picked"] + state["found"]) / 2 for state in env_state]


def saving(rollout, step, folder):
    """Keeps the rollouts of one step, and the weights that made them."""

    def rollout_and_save(prompts, trainer):
        batch = rollout(prompts, trainer)
        if trainer.state.global_step == step:
            trainer.save_model(folder / "weights")
            theirs = [
                batch[key] for key in ("prompt_ids", "completion_ids", "logprobs", "env_mask")
            ]
            names = "prompt_token_ids", "token_ids", "logprobs", "loss_mask"
            rows = [dict(zip(names, row, strict=True)) for row in zip(*theirs, strict=True)]
            (folder / "rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return batch

    return rollout_and_save


def train(folder, steps=18, rollouts=16):
    config = GRPOConfig(
        folder,
        max_steps=steps,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        num_generations=rollouts // 2,
        per_device_train_batch_size=rollouts,
        max_completion_length=64,  # both turns, and the environment's reply
        generation_kwargs={"max_new_tokens": 4, "stop_strings": ["."]},  # each turn
        gradient_checkpointing=False,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        logging_steps=1,
        report_to="none",
        save_strategy="no",
    )
    tasks = Dataset.from_list([task((a, b)) for a in BOXES for b in BOXES if a != b])
    # By default the cache would take 70% of a GPU's free memory, which the trainer needs.
    with LLM(MODEL, dtype="float32", kv_cache_bytes=1 << 30) as llm:
        rollout = saving(rollout_func(llm, environment=environment), steps // 3, folder)
        trainer = GRPOTrainer(MODEL, reward, config, tasks, rollout_func=rollout)
        trainer.train()
    return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]


if __name__ == "__main__":
    rewards = train(Path(sys.argv[1] if len(sys.argv) > 1 else "grpo"))
    print("Reward by step:", *(f"{each:.2f}" for each in rewards))
