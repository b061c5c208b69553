from loop_machine import check_loops
from loop_script import Rank


class ThisProcess:
    world_size, shard = 1, False

    def __init__(self):
        self.rank = Rank()

    def call(self, name, *args):
        return [self.rank.call(name, *args)]


def test_any_loop_makes_the_updates_of_plain_fp32_on_whole_windows():
    check_loops(ThisProcess(), seeds=10)
