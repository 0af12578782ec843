"""What a loader does to the trainer's process, and what it leaves behind."""

import gc
import itertools
import logging
import multiprocessing
import os
import resource
import signal

import psutil
import torch
import torch.distributed as dist
from chat_models import qwen_processor
from planned import seen, text_encoder, write_chats
from shards import chat, jpeg, write_blend, write_dataset

from energon_chatml import ChatMLTaskEncoder, build_data_loader

FORK = multiprocessing.get_context("fork")


def in_a_process(function):
    process = FORK.Process(target=function)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_workers_end_with_a_killed_trainer(tmp_path):
    write_dataset(tmp_path, [chat("?", "!", images=[jpeg(300, 300)])] * 8)
    encoder, started = ChatMLTaskEncoder(qwen_processor(), seq_length=8192), FORK.Event()

    def train():
        batches = iter(build_data_loader(tmp_path, encoder, batch_size=4, num_workers=4))
        next(batches)
        started.set()
        signal.pause()

    trainer = FORK.Process(target=train)
    trainer.start()
    assert started.wait(120)
    workers = psutil.Process(trainer.pid).children()
    trainer.kill()
    trainer.join(1)
    _, alive = psutil.wait_procs(workers, timeout=5)
    assert len(workers) == 4 and all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


def test_many_shards_fit_a_small_limit_of_open_files(tmp_path):
    for number in range(20):
        write_chats(tmp_path / f"d{number}", [1] * 100, shard_size=1)
    blend, encoder = (
        write_blend(tmp_path / "blend.yaml", **{f"d{number}": 1 for number in range(20)}),
        text_encoder(),
    )

    def train():
        limit = psutil.Process().num_fds() + 512  # earlier tests leave files open in this process
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        assert len(seen(build_data_loader(blend, encoder, batch_size=50, epochs=1, num_workers=0))) == 2000

    in_a_process(train)


def test_the_trainers_collector_generator_and_terminal_are_left_alone(tmp_path, capfd):
    loader = build_data_loader(write_chats(tmp_path, range(1, 30)), text_encoder(), batch_size=2, pack=True)
    capfd.readouterr()
    gc.freeze()
    frozen, random_state = gc.get_freeze_count(), torch.get_rng_state()
    list(itertools.islice(loader, 3))
    loader.close()
    assert gc.isenabled() and gc.get_freeze_count() > 0.99 * frozen
    assert torch.equal(torch.get_rng_state(), random_state) and capfd.readouterr() == ("", "")


def test_an_abandoned_pass_leaves_no_workers(tmp_path):
    loader = build_data_loader(write_chats(tmp_path, range(1, 30)), text_encoder(), batch_size=2, split="val")
    before = set(multiprocessing.active_children())
    next(iter(loader))
    assert set(multiprocessing.active_children()) <= before


def guess_as_rank(rank, data, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    messages = []
    logging.getLogger("energon_chatml").addFilter(lambda record: messages.append(record.getMessage()))
    own_group = [dist.new_group([0]), dist.new_group([1])][rank]
    alone = build_data_loader(
        data, text_encoder(), batch_size=1, group=own_group, measure_with=dist.group.WORLD
    )
    assert (alone.rank, alone.world_size, messages) == (0, 1, [])
    guessed = build_data_loader(data, text_encoder(), batch_size=1)
    assert (guessed.rank, guessed.world_size) == (rank, 2)
    assert rank or "pass the data-parallel group as group=" in messages[0]


def test_ranks_come_from_the_group_and_a_guess_is_told(tmp_path):
    arguments = write_chats(tmp_path / "data", [1, 2]), tmp_path / "store"
    torch.multiprocessing.start_processes(guess_as_rank, arguments, 2, start_method="fork")
