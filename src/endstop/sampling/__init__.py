"""From logits to tokens. Needs torch."""
