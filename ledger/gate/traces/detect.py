"""Find out, without importing anything, whether the application has set up an SDK."""

import logging
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ledger.gate.traces.run_spans import RunSpans


def spans_if_traced(writer: object, run_id: str) -> "RunSpans | None":
    """The spans of what `writer` commits. Any that are open when it is dropped then end."""
    # Another thread may be halfway through importing it.
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not hasattr(trace, "get_tracer_provider"):
        return None
    try:
        provider = trace.get_tracer_provider()
        if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
            return None
        from ledger.gate.traces.run_spans import RunSpans

        return RunSpans(provider, writer, run_id)
    except Exception:
        logging.getLogger("haltledger").exception("run %s is not traced", run_id)
        return None
