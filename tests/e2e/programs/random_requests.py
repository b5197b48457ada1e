"""Sends seeded random requests to PyTorch's allocator, in one process and on one card for each of its settings."""

import os
import random
import sys

import torch

for card, settings in enumerate(sys.argv[1:]):
    if os.fork():
        os.wait()
        continue
    torch._C._accelerator_setAllocatorSettings(settings)
    torch.cuda.set_device(card)
    if "garbage" in settings:
        torch.cuda.set_per_process_memory_fraction(0.9)
    generator, live = random.Random(card), []
    streams = [torch.cuda.current_stream(), torch.cuda.Stream()]
    for _ in range(4000):
        choice = generator.random()
        if choice < 0.005:
            torch.cuda.empty_cache()
        elif choice < 0.5 and live:
            live.pop(generator.randrange(len(live)))
        elif sum(map(len, live)) < 1 << 30:
            with torch.cuda.stream(streams[choice > 0.9]):
                size = generator.randrange(1, 1 << generator.choice([10, 20, 21, 23, 25, 28]))
                live.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    print("RETRIES", torch.cuda.memory_stats()["num_alloc_retries"], flush=True)
    sys.exit()
