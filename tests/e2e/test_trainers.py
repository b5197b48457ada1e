"""What published training scripts do, in small."""

import pytest
from harness import OLDER_PYTHONS, PYTHON, check, line_of, reporting, write_script


def test_a_short_step_at_the_end_of_an_epoch_is_no_change_of_shape(tmp_path):
    source = """
    import torch
    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    while True:
        for batch in range(5):
            model(torch.ones(2, 8, device="cuda")).sum().backward()
            if batch >= 3:
                optimizer.step()
                optimizer.zero_grad()
    """
    outcome = check(tmp_path, source)
    assert outcome.report["coverage"]["steps"] == 5, outcome


COARSE_AND_FINE = """
import torch
field = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU(), torch.nn.Linear(512, 512)).cuda()
optimizer = torch.optim.SGD(field.parameters(), 0.1)
def query(points):
    return field(points)
while True:
    coarse = query(torch.randn(8192, 512, device="cuda")).detach()
    query(coarse).sum().backward()
    optimizer.step()
"""


def test_no_grad_is_not_advised_for_a_line_that_also_trains(tmp_path):
    outcome = check(tmp_path, COARSE_AND_FINE)
    (cause,) = (cause for cause in outcome.report["causes"] if cause["id"] == "missing_no_grad")
    assert cause["line"] == line_of(COARSE_AND_FINE, "coarse ="), outcome


@pytest.mark.parametrize("python", [PYTHON, *OLDER_PYTHONS])
def test_fused_attention_reads_no_value(tmp_path, python):
    source = """
    import torch
    heads = torch.randn(2, 8, 1024, 64, device="cuda")
    torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
    """
    assert check(tmp_path, source, python=python).report["guesses"] == []


@pytest.mark.parametrize(("elements", "vary"), [(1000, False), (1_000_000, True)])
def test_a_masked_loss_is_a_change_of_shape_only_if_it_is_large(tmp_path, elements, vary):
    source = f"""
    import itertools, torch
    weight = torch.zeros(2**28, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    for step in itertools.count():
        weight[:{elements}][torch.arange({elements}, device="cuda") > step].sum().backward()
        optimizer.step()
    """
    assert check(tmp_path, source).report["coverage"]["shapes_vary"] == vary


def test_an_encoder_that_visits_the_card_only_to_fill_a_cache_is_offloaded(tmp_path):
    source = """
    import torch
    from torch import nn
    class Encoder(nn.Sequential): pass
    encoder, model = Encoder(*(nn.Linear(8192, 8192) for _ in range(12))), nn.Linear(8192, 8)
    with torch.no_grad():
        nn.Conv2d(3, 4, 1).cuda()(torch.zeros(1, 3, 8, 8, device="cuda"))
        cached = encoder.cuda()(torch.zeros(4, 8192, device="cuda"))
    encoder.cpu()
    optimizer = torch.optim.SGD(model.cuda().parameters(), 0.1)
    while True:
        model(cached).sum().backward()
        optimizer.step()
    """
    outcome = reporting(tmp_path, "fit", "--memory", "2GiB", "--", PYTHON, write_script(tmp_path, source))
    assert outcome.status == 0 and outcome.report["plan"]["fixes"][0]["target"].startswith("Encoder"), outcome


def test_a_model_that_comes_and_goes_is_offloaded_once(tmp_path):
    source = """
    import torch
    from torch import nn
    class Base(nn.Sequential): pass
    base, head = Base(*(nn.Linear(8192, 8192) for _ in range(12))).requires_grad_(False), nn.Linear(8192, 8).cuda()
    encoder = nn.Conv2d(3, 4, 1).cuda()
    for _ in range(4):  # it makes room for the encoder, the first time before any module has been called
        base.cuda().cpu()
        encoder(torch.zeros(1, 3, 8, 8, device="cuda"))
    optimizer = torch.optim.SGD(head.parameters(), 0.1)
    base.cuda()
    while True:
        head(base(torch.zeros(4, 8192, device="cuda"))).sum().backward()
        optimizer.step()
    """
    words = ("--memory", "2GiB", "--host-memory", "7GiB", "--", PYTHON, write_script(tmp_path, source))
    outcome = reporting(tmp_path, "fit", *words)
    assert outcome.status == 0 and outcome.report["plan"]["fixes"][0]["target"].startswith("Base"), outcome


def test_a_library_that_is_the_first_to_import_torch_is_patched_once_it_is_whole(tmp_path):
    library = """
    from oomless.imports import when_imported
    for word in ("one", "two"):  # as a plan does, while this module's `import torch` runs
        when_imported("library", lambda module, word=word: print(word, module.LAST))
    LAST = "whole"
    """
    write_script(tmp_path, library, "library.py")
    outcome = check(tmp_path, "import library, torch; torch.ones(1, device='cuda')")
    assert outcome.status == 0 and "one whole\ntwo whole" in outcome.stderr, outcome


def test_threads_that_fill_a_cache_make_their_first_calls_at_once(tmp_path):
    source = """
    import threading, time, torch
    from concurrent.futures import ThreadPoolExecutor
    from oomless import naming
    from torch import nn
    naming.on_named.insert(0, lambda *_: time.sleep(0.01))  # lets another thread in at the worst moment
    together, picture = threading.Barrier(4), torch.ones(4, device="cuda")
    def encode(encoder):
        together.wait()
        return encoder(picture)
    with ThreadPoolExecutor(4) as pool:
        encoder = nn.Sequential(*(nn.Sequential(nn.Identity()) for _ in range(10)))
        list(pool.map(encode, [encoder] * 4))
    """
    outcome = check(tmp_path, source)
    assert outcome.status == 0, outcome


def test_saves_that_overlap_in_two_threads_leave_the_phase_as_it_was(tmp_path):
    source = """
    import threading, torch
    model = torch.nn.Linear(8, 8).cuda()
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))
    class Slow:
        def __init__(self, began, until):
            self.began, self.until = began, until
        def __reduce__(self):
            self.began.set()
            self.until.wait()
            return int, ()
    def second():
        first_began.wait()
        torch.save(Slow(second_began, first_ended), "second.pt")
    (thread := threading.Thread(target=second)).start()
    torch.save(Slow(first_began, second_began), "first.pt")
    first_ended.set()
    thread.join()
    model(torch.empty(1 << 27, 8, device="cuda"))
    """
    outcome = check(tmp_path, source, "--memory", "6GiB")
    assert outcome.report["oom"]["phase"] == "forward", outcome


def test_a_wrapper_that_a_library_generates_is_no_line_of_the_scripts(tmp_path):
    source = """
    import torch
    generated = {}
    exec(compile("def call(function, *args): return function(*args)", "<@checked(ones)>", "exec"), generated)
    held = generated["call"](torch.ones(1 << 20).to, "cuda")  # own
    """
    largest = check(tmp_path, source).device["by_line"][0]
    assert largest["file"].endswith("train.py") and largest["line"] == line_of(source, "# own")
