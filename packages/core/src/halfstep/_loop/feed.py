"""What one prepared loader tells the loop's adapter."""

from typing import Any

from halfstep._errors import HalfstepError
from halfstep._loop.adapter import LoopAdapter
from halfstep._loop.batches import Pass, Source


class Feed:
    def __init__(self, loop: LoopAdapter) -> None:
        self._loop: LoopAdapter | None = loop
        self.source = Source()

    def pass_began(self, resumed: bool) -> Pass:
        if self._loop is None:
            raise HalfstepError("This loader was released. Pass it to rt.prepare to use it again.")
        current = self._loop.batches.begin(self.source)
        for stepper in self._loop.steppers if resumed else ():
            stepper.follower.resume(current)
        return current

    def batch_drawn(
        self, token: Pass, batch: Any, *, last: bool, filler: bool, uneven: bool
    ) -> Any:
        if self._loop is None:
            return batch
        self._loop.batch_drawn(token)
        return self._loop.batches.draw(token, batch, last, filler, uneven)

    def pass_ended(self, token: Pass, *, exhausted: bool) -> bool | None:
        return None if self._loop is None else self._loop.pass_ended(token, exhausted)

    def release(self) -> None:
        if (loop := self._loop) is not None:
            self._loop = None
            loop.batches.forget(self.source)
