"""Map each step of an agent to nine balanced-ternary digits, and judge the trajectory: OK, WATCH, ALERT or BLOCK.

These are fixed rules over signals. They know no more than the signals say.
"""

from .audit import audit_session, audit_step, encode_state
from .recorded import audit_run, policy, run_signals

__all__ = ["audit_run", "audit_session", "audit_step", "encode_state", "policy", "run_signals"]
