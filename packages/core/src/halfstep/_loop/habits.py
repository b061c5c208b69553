"""What a loop is told when it would train wrong, or when its meaning cannot be known."""

from halfstep._errors import HalfstepError, warn


def foreign_gradients() -> HalfstepError:
    return HalfstepError(
        "These gradients did not come from rt.backward(loss), so they lack the loss scale and "
        "weight that this step divides by. Replace loss.backward() with it, or call "
        "zero_grad(). A copy of a prepared optimizer must go through rt.prepare first."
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


def two_weights(first: float, second: float) -> str:
    return (
        f"A micro-batch has one weight, but its backward calls gave {first:g} and {second:g}. "
        "Their losses add up, so pass each the same weight. To make them separate micro-batches, "
        "call optimizer.step() between them, or pass Runtime(accumulate='manual')."
    )


def warn_of_waiting_for_sync() -> None:
    warn(
        "sync_gradients stays False until optimizer.step() has ended enough micro-batches. "
        "Call step() after every micro-batch: it updates only when the window closes."
    )


def warn_of_own_count(backwards: int, accumulate: int) -> None:
    warn(
        f"{backwards} calls of rt.backward came before one optimizer.step(), so their losses add "
        f"up to one micro-batch, and accumulate={accumulate} waits for {accumulate} of those. If "
        "they are separate batches, call step() after each, or keep your own count and pass "
        "Runtime(accumulate='manual')."
    )


def warn_of_edit() -> None:
    warn(
        "Gradients were changed outside rt.backward while scaled or partial, or were left from the "
        "last update. Use rt.backward for every loss, rt.clip_grad_norm_ to clip, and the prepared "
        "optimizer's zero_grad(). Call rt.unscale_gradients() before editing them."
    )


def warn_of_zero_grad() -> None:
    warn(
        "zero_grad() cannot take a backward out of an open window, so its gradients stay. To leave "
        "a batch out, do not call rt.backward, or pass it weight=0."
    )


def warn_of_missed_edit(left_open: bool) -> None:
    outcome = "stays open until the next batch" if left_open else "closes without that"
    warn(
        "This loop clips or edits the gradients of each window's last micro-batch, but this window "
        f"ended early and had none, so it {outcome}. Clip with Runtime(max_grad_norm=...) or "
        "rt.clip_grad_norm_, which reach every update."
    )


def warn_of_missed_sync() -> None:
    warn(
        "The loader ran out in the middle of a window, on a batch that the loop passed over or "
        "stepped on several times. The window closes now, though rt.sync_gradients was never True "
        "for it. Call scheduler.step() and rt.clip_grad_norm_ on every micro-batch, and read "
        "optimizer.updates to notice an update."
    )


def warn_of_misread_last_batch() -> None:
    warn(
        "The previous step was taken for the last of the epoch, and closed a window early: the "
        "loop takes several steps on one batch. Later epochs allow for that. To close "
        "windows yourself, use rt.prepare(loader, close_window=False) and rt.close_window()."
    )


def warn_of_unknown_batch() -> None:
    warn(
        "halfstep cannot tell which batch of a prepared loader this loss came from, if any. That "
        "matters, since an epoch's last batch closes the window, and a repeated batch that only "
        "evens out the ranks must not train. Give the prepared model the batch's own tensors, or "
        "slices of them, and transform them in the dataset, the collate function or the model."
    )


def warn_of_last_batch_out_of_turn() -> None:
    warn(
        "The loop kept an epoch's batches, and shuffles them or leaves some out, so the last of "
        "them closes no window. Call rt.close_window() where an epoch ends, and prepare the loader "
        "with close_window=False to silence this."
    )


def warn_of_filler_in_a_shared_loss() -> None:
    warn(
        "This loss joins a real batch with a repeat that only evens out the ranks, so the repeat "
        "trains too. Call rt.backward on each batch's loss apart."
    )


def warn_of_two_loaders() -> None:
    warn(
        "This optimizer trains on several prepared loaders. It follows the one that the loop drew "
        "from first, whose last batch closes its windows and whose fillers weigh 0, though "
        "another was prepared first. Prepare the main loader first, and draw from it first."
    )


def warn_of_shorter_loader() -> None:
    warn(
        "A second loader ran out before the one that this optimizer follows, so the epoch ended "
        "with its window open. Put the shorter loader first in zip and in rt.prepare, or prepare "
        "them with close_window=False and call rt.close_window() where it should close."
    )


def warn_of_inner_pass() -> None:
    warn(
        "The loop trained on a whole pass over a second loader while its pass over the first was "
        "unfinished. Only the first closes windows, so this one stays open. Call rt.close_window() "
        "to close it, and prepare the second loader with close_window=False to silence this."
    )


def warn_of_original_optimizer() -> None:
    warn(
        "The weights changed since the last rt.backward, but not through a prepared optimizer. "
        "Step the optimizer that rt.prepare returned: the original sees scaled or unclipped "
        "gradients."
    )


def warn_of_unprepared_optimizer(sign: str) -> None:
    warn(
        f"{sign}. rt.backward leaves gradients scaled, unreduced or unclipped until a prepared "
        "optimizer steps. Pass every optimizer to rt.prepare, and step what it returns. Freeze "
        "parameters that no optimizer trains."
    )


def warn_of_unprepared_scheduler() -> None:
    warn(
        "The learning rate moves, but not through a prepared scheduler. Any other scheduler ticks "
        "even when no update was applied. Pass it to rt.prepare, and step what that returns."
    )
