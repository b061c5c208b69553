"""What one prepared loader tells the loop's adapter."""

from typing import Any

from halfstep._data.place import Use
from halfstep._errors import HalfstepError
from halfstep._loop.adapter import LoopAdapter
from halfstep._loop.batches import Pass, Source


class Feed:
    def __init__(self, loop: LoopAdapter) -> None:
        self._loop: LoopAdapter | None = loop
        self.source = Source()

    @property
    def trains(self) -> bool:
        return self.source.trains

    @property
    def just_loaded(self) -> bool:
        return self._loop is not None and self._loop.looks is not None

    def pass_began(self, resumed: bool, from_load: bool) -> Pass:
        if (loop := self._loop) is None:
            raise HalfstepError("This loader was released. Pass it to rt.prepare to use it again.")
        if loop.looks:
            under_way = any(each.source.trains for each in loop.batches.running)
            loop.looks.pass_begins(
                self.source, from_load, resumed and self.trains and not under_way
            )
        current = loop.batches.begin(self.source, resumed)
        for stepper in loop.steppers if resumed else ():
            stepper.follower.resume(current)
        return current

    def batch_drawn(
        self, token: Pass, batch: Any, *, last: bool, filler: bool, uneven: bool
    ) -> Any:
        if self._loop is None:
            return batch
        self._loop.batch_drawn(token)
        return self._loop.batches.draw(token, batch, last, filler, uneven)

    def pass_ended(self, token: Pass, *, exhausted: bool) -> None:
        if self._loop is not None:
            self._loop.pass_ended(token, exhausted)

    def use_of(self, token: Pass) -> Use:
        steppers = self._loop.steppers if self._loop else []
        stepped: bool | None = None
        if self.trains:
            # Where the loop draws ahead, a short pass can be over before its first loss.
            in_hand = self.source.drawn_ahead and token.complete and token.evaluated is None
            stepped = token.trained or in_hand
        elif any(stepper.steps for stepper in steppers):
            # No loss leads back to a loader of targets, or to a second one that is transformed.
            so_far = token.running and any(s.follower.stepped_during(token) for s in steppers)
            stepped = token.stepped or so_far
        return Use(stepped, token.evaluated is not None, token.outlived)

    def release(self) -> None:
        if (loop := self._loop) is not None:
            self._loop = None
            loop.batches.forget(self.source)
