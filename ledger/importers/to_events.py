"""Turn a source's steps into events: digests for its content, and a cost for its usage."""

from datetime import UTC, datetime

from ledger.gate.draft import Draft
from ledger.gate.exit_status import command_failed
from ledger.gate.fingerprints import arguments_fingerprint, fingerprint
from ledger.importers.source_run import USAGE_FIELDS, SourceStep, SourceTool
from ledger.log.content_writer import ContentWriter
from ledger.log.json_value import JsonValue, to_json
from ledger.log.statements import RowChanges
from ledger.prices import BilledUsage, PriceList, PriceQuery
from ledger.providers.messages import is_blank
from projections import events as ev
from projections.chain import Head
from projections.imported import cost_of, records_user_messages, usage_and_extras
from projections.money import Usage
from projections.state import fold
from projections.values import label, saturate


class StepRecorder:
    """Makes the events of one imported run."""

    def __init__(
        self, started: ev.RunStarted, content: ContentWriter, prices: PriceList, at: datetime
    ) -> None:
        self._content, self._prices, self._at = content, prices, at
        self._marks_messages = records_user_messages(started)
        # Nothing is drafted on it. The gate takes its fingerprints from one.
        self._draft = Draft("", fold([started]), Head(), content, at, None)

    def event(
        self, number: int, step: SourceStep, counted_in: str | None, rows: RowChanges
    ) -> ev.StepImported:
        """The step as its source has it. Its content goes into `rows`."""
        counts = {name: getattr(step, name) for name in USAGE_FIELDS}
        usage = {name: count and saturate(count) for name, count in counts.items()}
        return ev.StepImported(
            at=self._at,
            step=number,
            model=step.model and label(step.model),
            request_id=step.call_id and label(step.call_id),
            counted_in=counted_in,
            reply=store_sorted(self._content, step.reply, rows),
            started_at=_in_utc(step.started_at),
            finished_at=_in_utc(step.finished_at),
            tools=tuple(self._tool(tool, rows) for tool in step.tools),
            new_user_message=self._marks_messages and step.new_user_message,
            empty=self._marks_messages and _is_empty(step),
            **(dict.fromkeys(USAGE_FIELDS, 0) if counted_in else usage),
        )

    def priced(self, step: ev.StepImported, source: SourceStep) -> ev.StepImported:
        """With the cost of its usage, unless the source states one or nobody can know."""
        step = self._with_own_cost(step, source)
        if step.counted_in or not (micros := self.embedding_micros(source)):
            return step
        cost = None if step.cost_micros is None else step.cost_micros + micros
        return step.model_copy(update={"cost_micros": cost, "embedding_micros": micros})

    def embedding_micros(self, source: SourceStep) -> int:
        """What a step's embeddings cost, as far as they have a price."""
        micros, at = 0, source.started_at or self._at
        for one in source.embeddings:
            usage = Usage(input=one.input_tokens or 0, output=0)
            model = one.model or ""
            # The catalogue cannot tell the maker of these from their names.
            is_openais = model.startswith(("text-embedding-3", "text-embedding-ada"))
            query = PriceQuery(model, provider="openai" if is_openais else None)
            rates = self._prices.billed(query, BilledUsage(usage), at)
            micros += one.cost_micros or (cost_of(usage, rates, {}) if rates else None) or 0
        return micros

    def _with_own_cost(self, step: ev.StepImported, source: SourceStep) -> ev.StepImported:
        if step.cost_micros is not None:
            return step
        has_own_price = step.model and self._prices.own_price(step.model)
        if source.stated_micros is not None and not (has_own_price and step.input_tokens):
            return step.model_copy(update={"cost_micros": source.stated_micros})
        if not step.model or (counted := usage_and_extras(step)) is None:
            return step
        usage, extras = counted
        at = step.started_at or step.finished_at or self._at
        query = PriceQuery(step.model, variant=source.variant)
        if source.shares and not step.counted_in:
            fees = {"web_searches": step.web_searches} if step.web_searches else {}
            rates, extras = self._prices.billed_in_shares(query, source.shares, fees, at)
            if rates and not extras.keys() - fees.keys() <= rates.extras.keys():
                return step  # one of the models has no price
        else:
            # The rate for long prompts goes by one call's input, which a sum overstates.
            prompt_tokens = 1 if source.is_total else usage.input // source.summed_calls
            one_call = Usage(input=prompt_tokens, output=usage.output)
            rates = self._prices.billed(query, BilledUsage(one_call, extras=extras), at)
        if rates is None or (cost := cost_of(usage, rates, extras)) is None:
            return step
        return step.model_copy(update={"rates": rates, "cost_micros": cost})

    def _tool(self, tool: SourceTool, rows: RowChanges) -> ev.ImportedTool:
        failed = tool.failed
        if failed is None and tool.result and self._draft.state.started.rules >= 2:
            # An exit status is the log's own word, where other text would only be a guess.
            failed = command_failed(tool.result.value(), tool.arguments.value()) or None
        name, kind = label(tool.name), "tool_error" if failed else "tool_result"
        compared = tool.result and fingerprint(self._draft, name, tool.arguments, kind, tool.result)
        return ev.ImportedTool(
            name=name,
            arguments=self._content.keep(_sorted(tool.arguments), rows),
            result=store_sorted(self._content, tool.result, rows),
            fingerprint=compared.digest if compared else None,
            arguments_fingerprint=arguments_fingerprint(self._draft, name, tool.arguments),
            ignored=compared.ignored if compared else (),
            failed=failed,
            started_at=_in_utc(tool.started_at),
            finished_at=_in_utc(tool.finished_at),
        )


def _is_empty(step: SourceStep) -> bool:
    return not step.tools and is_blank({"content": step.reply and step.reply.value()})


def store_sorted(content: ContentWriter, value: JsonValue | None, rows: RowChanges) -> str | None:
    """Add a value to `rows`, and return its digest."""
    return None if value is None else content.keep(_sorted(value), rows)


def _sorted(value: JsonValue) -> JsonValue:
    """Keys are sorted, so that a file that was saved again has the same digests."""
    has_keys = value.data.startswith((b"{", b"["))
    return to_json(value.value(), sort_keys=True) if has_keys else value


def _in_utc(moment: datetime | None) -> datetime | None:
    return moment and moment.astimezone(UTC)
