"""What a loop is told, before the update, when it would train wrong or is ambiguous."""

from halfstep._errors import HalfstepError

_ENDLESS = "give the second an endless sampler, which leaves no fillers"


def foreign_gradients() -> HalfstepError:
    return HalfstepError(
        "These gradients did not come from rt.backward(loss), so they lack the loss scale and "
        "weight that this step divides by. Replace loss.backward() with it, or call "
        "zero_grad(). A copy of a prepared optimizer must go through rt.prepare first."
    )


def edited_gradients() -> HalfstepError:
    return HalfstepError(
        "Gradients were changed outside rt.backward while scaled or partial, or were left from the "
        "last update, so this update was not made. Use rt.backward for every loss, "
        "rt.clip_grad_norm_ to clip, and the prepared optimizer's zero_grad(). Call "
        "rt.unscale_gradients() before any other edit."
    )


def cleared_gradients() -> HalfstepError:
    return HalfstepError(
        "An open window's gradients were cleared. Call zero_grad() on the optimizer or model "
        "that rt.prepare returned, not on the original."
    )


def shared_gradients() -> HalfstepError:
    return HalfstepError(
        "Two optimizers share parameters, and both claim the same gradients. Give each "
        "parameter to one, or let them take turns of whole windows: rt.close_window() ends one."
    )


def missed_edit() -> HalfstepError:
    return HalfstepError(
        "This loop edits the gradients of each window's last micro-batch, which halfstep cannot "
        "repeat for a window that closes early. Clip with Runtime(max_grad_norm=...) or "
        "rt.clip_grad_norm_, or close every window yourself, with accumulate='manual'."
    )


def two_weights(first: float, second: float) -> ValueError:
    return ValueError(
        f"A micro-batch has one weight, but its backward calls gave {first:g} and {second:g}. "
        "Their losses add up, so pass each the same weight. To make them separate micro-batches, "
        "call optimizer.step() between them, or pass Runtime(accumulate='manual')."
    )


def own_count(batches: int, accumulate: int) -> HalfstepError:
    return HalfstepError(
        f"{batches} batches had a backward with no optimizer.step() between them, but "
        f"accumulate={accumulate} counts the calls of step(). Call it after every batch: it "
        "updates only when the window closes. To keep your own count, use accumulate='manual'. If "
        "they are losses of one micro-batch, add them up and call rt.backward once."
    )


def unprepared_optimizer(sign: str) -> HalfstepError:
    return HalfstepError(
        f"{sign}. Only a prepared optimizer makes the right update from gradients that are scaled, "
        "unreduced or unclipped, or to weights of 16 bits. Pass every optimizer to rt.prepare, and "
        "step what it returns."
    )


def unprepared_scheduler() -> HalfstepError:
    return HalfstepError(
        "A scheduler that was not prepared has moved the learning rate. It would tick for every "
        "micro-batch and every skipped update. Pass it to rt.prepare, and step what that returns."
    )


def second_step_on_last_batch() -> HalfstepError:
    return HalfstepError(
        "The previous step closed the window, as the last of the epoch, and now that batch trains "
        "again. Use rt.prepare(loader, close_window=False), and call rt.close_window() after each "
        "epoch."
    )


def unknown_batch() -> HalfstepError:
    return HalfstepError(
        "halfstep cannot tell which batch this loss came from: the loop holds several, and the "
        "model was given none of their own tensors. An epoch's last batch closes the window, and a "
        "filler must not train. Transform batches in the dataset, the collate function or the "
        "model. In one process, rt.prepare(loader, close_window=False) does too."
    )


def kept_a_resumed_pass() -> HalfstepError:
    return HalfstepError(
        "The loop has kept the batches of a resumed pass and repeats them, as itertools.cycle "
        "does, but those are only the rest of an epoch. Draw them anew each time, with "
        "`while True: yield from loader`."
    )


def saved_before_training() -> HalfstepError:
    return HalfstepError(
        "The loader's position was saved between drawing this batch and training on it, and that "
        "checkpoint would leave the batch out. Save at the end of the loop's body."
    )


def filler_in_a_shared_loss() -> HalfstepError:
    return HalfstepError(
        "On some rank, this loss joins a real batch with a filler, a repeat that only evens out "
        "the ranks. Call rt.backward on each batch's loss apart."
    )


def filler_of_a_second_loader() -> HalfstepError:
    return HalfstepError(
        "The second loader has run out on some rank, so this loss joins a real batch with a "
        f"filler. Put the shorter loader first in zip and in rt.prepare, or {_ENDLESS}."
    )


def loaders_in_doubt() -> HalfstepError:
    return HalfstepError(
        "This optimizer follows the loader that the loop drew from first, whose filler would drop "
        "a real batch of the loader that was prepared first. Prepare the main loader first, and "
        f"draw from it first, or {_ENDLESS}."
    )
