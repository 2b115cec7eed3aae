"""Chat formats: messages to token ids, and sampled ids back to a message.

`ChatFormat` is the one way in. A model family is data (family.py, families.py). On the way in,
messages.py makes one neutral form, and template.py shapes that for the checkpoint's own template.
On the way out, reply.py turns ids into marked text for parser.py. bridge.py finds what follows a
sampled turn, and call_grammar.py writes the grammar of a call.
"""

from endstop.chat.family import CallFormat, Family
from endstop.chat.format import ChatFormat

__all__ = ["CallFormat", "ChatFormat", "Family"]
