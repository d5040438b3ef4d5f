"""What a job runs: one of the scripts, as `train.py` in a folder of its own."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from tests.testcluster.layout import ROOT

_SCRIPTS = Path(__file__).with_name("scripts")
PLAIN_JAX, MODEL_JAX, MODEL_TORCH = "plain_jax.py", "model_jax.py", "model_torch.py"
TITLES = {PLAIN_JAX: "Plain JAX", MODEL_JAX: "JAX transformer", MODEL_TORCH: "PyTorch/XLA"}


@dataclass(frozen=True)
class Program:
    script: str
    hosts: int = 2
    standby: bool = False
    # Whether a compiled program may be used again by the next attempt.
    keeps_programs: bool = True
    behind_a_shell: bool = False
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def command(self) -> list[str]:
        return ["sh", "-c", "python train.py"] if self.behind_a_shell else ["python", "train.py"]

    def lay_out(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        folder.chmod(0o777)
        shutil.copy(_SCRIPTS / self.script, folder / "train.py")
        shutil.copy(_SCRIPTS / "marks.py", folder)
        shutil.copy(ROOT / "examples" / "lm" / "train.py", folder / "lm.py")
