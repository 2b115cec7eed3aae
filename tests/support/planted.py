"""Rollouts that transformers' `generate` samples, sound or with one planted fault.

The audit's tests and its benchmark share them. No code of Endstop's takes part in the sampling.
"""

import copy
import random
import re
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

# Text that never changes, so that the model trained on it does not either.
TEXT = re.sub(r"\s+", " ", (Path(__file__).parents[2] / "LICENSE").read_text())


def save_trained(folder, steps=150):
    """A tiny Llama and a BPE, trained on the licence until its samples are about as peaked as a
    real model's, and mostly canonical."""
    backend = Tokenizer(BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=768, special_tokens=["<|eos|>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXT], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|eos|>")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 3}
    config = LlamaConfig(
        vocab_size=768, num_hidden_layers=2, bos_token_id=None, eos_token_id=0, **sizes
    )
    model, ids = LlamaForCausalLM(config), torch.tensor(tokenizer.encode(TEXT))
    optimizer = torch.optim.Adam(model.parameters(), 6e-3)
    for _ in range(steps):
        batch = ids[torch.randint(len(ids) - 48, (8, 1)) + torch.arange(48)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


class Sampler:
    """Makes files of `rows` rollouts of up to `length` tokens."""

    def __init__(self, folder, rows=16, length=64):
        self.folder, self.rows, self.length = folder, rows, length
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        self.bfloat16 = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()
        self._text = self.tokenizer.encode(TEXT, verbose=False)

    def prompts(self, seed):
        starts = random.Random(seed).sample(range(len(self._text) - 8), self.rows)
        return [self._text[start : start + 8] for start in starts]

    @torch.no_grad()
    def sample(self, seed, mode="raw", model=None, prompts=None, **settings):
        """`settings` are those of `generate`, with its top-k off unless it is given."""
        prompts = torch.tensor(prompts or self.prompts(seed))
        settings = {"do_sample": True, "top_k": 0, "max_new_tokens": self.length} | settings
        torch.manual_seed(seed)
        done = (model or self.model).generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            pad_token_id=self.tokenizer.eos_token_id,
            return_dict_in_generate=True,
            output_logits=mode != "processed",
            output_scores=mode == "processed",
            **settings,
        )
        outputs = done.sequences[:, prompts.shape[1] :]
        scale = settings.get("temperature", 1.0) if mode == "tempered" else 1.0
        steps = zip(done.scores or done.logits, outputs.T, strict=True)
        logprobs = torch.cat(
            [(s / scale).log_softmax(1).gather(1, t[:, None]) for s, t in steps], 1
        )
        rows, eos = [], self.tokenizer.eos_token_id
        for prompt, ids, own in zip(prompts.tolist(), outputs.tolist(), logprobs, strict=True):
            end = ids.index(eos) + 1 if eos in ids else len(ids)
            rows.append(
                {"prompt_token_ids": prompt, "token_ids": ids[:end], "logprobs": own[:end].tolist()}
            )
        return rows

    @torch.no_grad()
    def noisy(self, times, seed, model=None):
        """A copy whose weights have relative noise of `times` that of rounding to bfloat16."""
        model, generator = copy.deepcopy(model or self.model), torch.Generator().manual_seed(seed)
        values = torch.randn(1 << 16, generator=generator)
        rounding = (values.bfloat16().float() / values - 1)[values != 0].std()  # 0.0017
        for weight in model.parameters():
            noise = times * rounding * torch.randn(weight.shape, generator=generator)
            weight.copy_(weight.float() * (1 + noise))
        return model

    def encoded_again(self, row, keep_length=False):
        """With `keep_length`, the logprobs are cut or padded to the new ids."""
        ids = self.tokenizer.encode(
            self.tokenizer.decode(row["token_ids"]), add_special_tokens=False
        )
        logprobs = (row["logprobs"] + [0.0] * len(ids))[: len(ids)]
        return row | {"token_ids": ids} | ({"logprobs": logprobs} if keep_length else {})

    def with_one_row_encoded_again(self, rows, keep_length):
        """The row that it changes least, or `None` if it changes none."""
        changed = {
            number: again
            for number, row in enumerate(rows)
            if (again := self.encoded_again(row, keep_length))["token_ids"] != row["token_ids"]
        }
        if not changed:
            return None

        def new_ids(number):
            return len(set(changed[number]["token_ids"]) ^ set(rows[number]["token_ids"]))

        number = min(changed, key=new_ids)
        return [*rows[:number], changed[number], *rows[number + 1 :]]
