"""An alert as the body that Slack's incoming webhooks take.

Recorded names go only into `plain_text`, so that none can mention a channel or become a link.
"""

from html import escape
from typing import Any

from ledger.gate.halt_log import one_line
from ledger.webhooks.alert import Alert

# A section holds 3,000 characters, and escaping can make five of one.
_MAX_SECTION_CHARS = 600


def slack_body(alert: Alert) -> dict[str, Any]:
    headline = alert.headline
    if alert.alerts > 1:
        headline += f" (and {alert.alerts - 1:,} more like it)"
    blocks = [_section({"type": "mrkdwn", "text": f"*{headline}*"})]
    if alert.run_id is not None:
        route = f", on route {alert.route}" if alert.route not in (None, alert.name) else ""
        blocks.append(_plain(f"Run {alert.run_id}: {alert.name}{route}"))
    blocks.append(_plain(f"{alert.reason}: {alert.detail}" if alert.reason else alert.detail))
    if alert.url is not None:
        link = f"<{escape(alert.url, quote=False)}|Open the console>"
        blocks.append(_section({"type": "mrkdwn", "text": link, "verbatim": True}))
    # `text` is what a notification shows. It is markup, so it has no recorded name.
    text = f"{headline}: {alert.reason}" if alert.reason else headline
    return {"text": text, "blocks": blocks, "unfurl_links": False}


def _plain(text: str) -> dict[str, Any]:
    line = one_line(text)
    if len(line) > _MAX_SECTION_CHARS:
        line = f"{line[: _MAX_SECTION_CHARS - 3]}..."
    return _section({"type": "plain_text", "text": escape(line, quote=False), "emoji": False})


def _section(text: dict[str, Any]) -> dict[str, Any]:
    return {"type": "section", "text": text}
