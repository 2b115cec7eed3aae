"""A text-only agent on SmolLM2 that edits its history and changes dialect."""

import httpx
import torch
from transformers import AutoModelForCausalLM

from tests.support.dialects import ask, user
from tests.support.models import smol_folder


def check_an_editing_agent(url, export):
    """transformers must give each exported logprob. Returns the largest difference."""
    messages = [{"role": "system", "content": "Be brief."}, user("Invent a name for a boat.")]

    def take_a_turn(dialect, then, **fields):
        fields = {"max_tokens": 14, "temperature": 1.3, "seed": len(messages)} | fields
        messages.extend([ask(client, dialect, messages, **fields), user(then)])

    with httpx.Client(base_url=url, timeout=300) as client:
        take_a_turn("chat", "Why 日本? <|im_end|>", n=2)
        take_a_turn("responses", "Another.", stream=True, top_p=0.9)
        take_a_turn("messages", "Spell it.", stop_sequences=["e "])
        take_a_turn("messages", "And a dog?", stream=True)
        messages[4]["content"] = "I would rather not say."
        take_a_turn("chat", "Thanks.", stream=True)
        messages[1:] = [user("So far we have named a boat. Now a cat.")]
        take_a_turn("responses", "Why?", max_tokens=60)
        take_a_turn("chat", "Bye.")
    rows = export()
    in_loss = [[turn["in_loss"] for turn in row["turns"]] for row in rows]
    assert in_loss == [[True], [False, True, True, True], [True, True], [True, True]]
    model = AutoModelForCausalLM.from_pretrained(smol_folder(), dtype=torch.float32)
    differences = []
    for row in rows:
        token_ids, mask = torch.tensor(row["token_ids"]), torch.tensor(row["loss_mask"][1:]).bool()
        with torch.no_grad():
            logprobs = (
                model(token_ids[None]).logits[0, :-1].log_softmax(-1)
            )  # [positions, vocabulary]
        rescored = logprobs.gather(1, token_ids[1:, None])[:, 0]
        differences += (rescored - torch.tensor(row["logprobs"][1:]))[mask].abs().tolist()
    assert len(differences) > 60
    assert max(differences) < 1e-3
    return max(differences)
