"""Tests that a job keeps its identity from one Python process to the next."""

import shutil

import helpers

SCRIPT = '''
import sys, time, torch, raytrainer as rt
from torch.utils.data import DataLoader, Dataset

BEGAN, FOLDER, STOP = time.time(), sys.argv[1], int(sys.argv[2])
losses = []

class Rows(Dataset):
    def __len__(self):
        return 24
    def __getitem__(self, index):
        return {"x": torch.full((4,), index / 24), "file": f"{FOLDER}/{index}.png"}

class Net(torch.nn.Linear):
    def forward(self, x):
        # COMMENT
        return super().forward(x).tanh()

def step(model, batch):
    """DOCSTRING"""
    loss = model(batch["x"]).pow(2).mean()  # COMMENT
    losses.append(loss.item())
    print(FOLDER, time.time() - BEGAN)
    if rt.context().step == STOP:
        rt.context().stop("preempted")
    return loss

torch.seed()
learner = rt.Learner(
    model=Net(4, 2), step=step, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1)
)
trainer = rt.Trainer(name="r", epochs=2, workers=0, loggers=[], progress="none")
result = trainer.fit(learner, DataLoader(Rows(), 8))
print("ENDED", result.status, len(losses))
'''


def test_script_resumes_from_another_folder_with_other_comments_and_initial_weights(tmp_path):
    def run(script, folder, stop):
        output = helpers.python(script, folder, stop, cwd=folder).communicate()[0]
        return output.partition("ENDED ")[2].strip() or output

    (tmp_path / "here").mkdir()
    assert run(SCRIPT, tmp_path / "here", 2) == "interrupted 2"
    shutil.move(tmp_path / "here", tmp_path / "there")
    edited = SCRIPT.replace("# COMMENT", "# Two\n\n# lines").replace('"""DOCSTRING"""', "")
    assert run(edited, tmp_path / "there", 0) == "completed 4"
