"""The embedded engine, with continuous batching and a paged KV cache. Needs torch.

`EngineThread` calls `Engine.step` in a loop. In a step the `Scheduler` picks tokens to prefill or
decode, a runner computes their logits, and sampling/ draws the next tokens and checks for stops.
"""
