"""What published training scripts do, in small."""

from harness import check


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
