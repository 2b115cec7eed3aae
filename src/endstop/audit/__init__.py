"""`endstop audit`: how rollouts were really made, against how they are claimed to be.

rollouts.py reads any source as a stream. survey.py checks every rollout for what needs no model,
and draws a sample. scores.py rescores the sample with a plain forward pass, in float32 and again in
bfloat16 to measure rounding noise. diagnosis.py then weighs two independent kinds of evidence, the
recorded logprobs (logprob_fit.py) and the tokens (token_fit.py), and findings.py words the result.
"""

from endstop.audit.report import AuditReport, Finding
from endstop.audit.run import audit_rollouts

__all__ = ["AuditReport", "Finding", "audit_rollouts"]
