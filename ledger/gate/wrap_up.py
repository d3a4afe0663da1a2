"""The block in which a halted run may make one last model call."""

from types import FrameType

from ledger.context import LedgerContext
from ledger.gate.blocks import Block
from ledger.gate.calls import ModelCall
from ledger.gate.handle import RunHandle, abandon_open_streams
from ledger.gate.scope import OpenBlock, Scope
from ledger.gate.spawned_work import follow_spawned_work
from ledger.gate.writer import RunWriter


class WrapUp(Block, RunHandle):
    """Use it as `with book.wrap_up(halt):`, or with `async with`. Without a context, it replays."""

    def __init__(self, context: LedgerContext | None, run_id: str) -> None:
        super().__init__(run_id)
        self._context = context

    def model_call(
        self,
        model: str,
        request: object,
        *,
        max_output_tokens: int | None = None,
        input_tokens: int | None = None,
    ) -> ModelCall:
        """As `Run.model_call`. Send it with `call.max_output_tokens`, and without tools."""
        return ModelCall(self, model, request, max_output_tokens, input_tokens)

    def _open(self) -> None:
        if self._context is not None:
            self._writer = RunWriter.load(self._context, self.id)
            self._writer.wraps_up = True

    def _entered(self, frame: FrameType) -> None:
        self._open_block = OpenBlock.entered_at(frame, Scope(self)) if self._writer else None
        if self._open_block and self._open_block.frames:
            follow_spawned_work()

    def _leaving(self) -> None:
        if self._open_block:
            self._open_block.leave()

    def _close(self, error: BaseException | None) -> None:
        abandon_open_streams(self)
