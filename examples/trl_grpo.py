"""A few GRPO steps in TRL, with rollouts from Endstop. The reward is for words that are long."""

import tempfile

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from endstop import LLM
from endstop.integrations.trl import rollout_func

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def reward(completion_text, **_):
    return [len(text) / 40 for text in completion_text]


def train(rollout):
    questions = ["Name a colour.", "Name a fruit.", "Name a city."]
    dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": q}]} for q in questions])
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=3,
            learning_rate=1e-5,
            temperature=0.8,
            max_completion_length=8,
            num_generations=4,
            per_device_train_batch_size=4,
            gradient_checkpointing=False,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            report_to="none",
            save_strategy="no",
        )
        GRPOTrainer(MODEL, reward, config, dataset, rollout_func=rollout).train()


if __name__ == "__main__":
    with LLM(MODEL, dtype="float32") as llm:
        train(rollout_func(llm))
