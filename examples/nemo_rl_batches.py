"""NeMo-RL's batches through Endstop, with a stop string for each sample."""

import torch

from endstop import LLM
from endstop.integrations.nemo_rl import NemoGeneration

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", params={"max_new_tokens": 16}) as llm:
    prompts = [torch.tensor(llm.checkpoint.render(text)) for text in ("1, 2, 3,", "a b c")]
    data = {
        "input_ids": torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True),
        "input_lengths": torch.tensor([len(prompt) for prompt in prompts]),
        "stop_strings": [[", 6"], None],
    }
    batch = NemoGeneration(llm).generate(data, greedy=True)
print(batch["generation_lengths"].tolist(), batch["truncated"].tolist())
