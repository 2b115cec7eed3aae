"""From logits to tokens. Needs the `local` extra.

reference.py states the rules for one row, in plain torch. batch.py applies bias, penalties and bans
(edits.py), and gives the rest to the device's kernel. finish.py checks for stops on the device.
"""

from endstop.sampling.public import sample

__all__ = ["sample"]
