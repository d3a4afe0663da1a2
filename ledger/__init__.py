"""Haltledger stops an LLM agent before it passes a limit, and logs why.

These names are the whole public API. Every module below this one is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ledger import forks as _forks  # noqa: F401  (before anything is loaded on first use)

if TYPE_CHECKING:
    from ledger.api import Ledger as Ledger
    from ledger.driver.decisions import Call as Call
    from ledger.driver.decisions import Complete as Complete
    from ledger.driver.decisions import Fail as Fail
    from ledger.driver.driver import Driver as Driver
    from ledger.driver.model import Model as Model
    from ledger.driver.tool_agent import ToolAgent as ToolAgent
    from ledger.errors import ApprovalNeeded as ApprovalNeeded
    from ledger.errors import ApprovalRejected as ApprovalRejected
    from ledger.errors import Halted as Halted
    from ledger.errors import LedgerError as LedgerError
    from ledger.errors import RunBusy as RunBusy
    from ledger.errors import StoreUnavailable as StoreUnavailable
    from ledger.gate.run import Run as Run
    from ledger.tools.decorator import tool as tool
    from projections.limits import Limits as Limits
    from projections.money import Price as Price
    from projections.money import Usage as Usage
    from projections.shared.settings import Breaker as Breaker
    from projections.shared.settings import Budget as Budget
    from projections.zero import at_most as at_most

# Each is loaded on first use, so that a command which only reads the log starts without the gate.
_HOMES = {
    "ApprovalNeeded": "ledger.errors",
    "ApprovalRejected": "ledger.errors",
    "Breaker": "projections.shared.settings",
    "Budget": "projections.shared.settings",
    "Call": "ledger.driver.decisions",
    "Complete": "ledger.driver.decisions",
    "Driver": "ledger.driver.driver",
    "Fail": "ledger.driver.decisions",
    "Halted": "ledger.errors",
    "Ledger": "ledger.api",
    "LedgerError": "ledger.errors",
    "Limits": "projections.limits",
    "Model": "ledger.driver.model",
    "Price": "projections.money",
    "Run": "ledger.gate.run",
    "RunBusy": "ledger.errors",
    "StoreUnavailable": "ledger.errors",
    "ToolAgent": "ledger.driver.tool_agent",
    "Usage": "projections.money",
    "at_most": "projections.zero",
    "tool": "ledger.tools.decorator",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ledger' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
