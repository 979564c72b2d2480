"""From a command line to a process that is ready to train."""

import os
import shutil
import sys
import warnings
from collections.abc import Callable

import torch

from ..generators import seed_everything
from ..limits import check_memory
from ..messages import UserError, first_line, say
from .flags import AnyFlags, Flags, check_ranges, parse, settings
from .identity import keep_stored_settings
from .signals import on_signal, stop
from .their_flags import translate

OTHER_BUILD = (
    "PyTorch's default build needs driver 580 or later, and a card newer than a V100 or P100. "
    "Otherwise install its CUDA 12.6 build: pip install --force-reinstall "
    f"torch=={torch.__version__.partition('+')[0]} --index-url https://download.pytorch.org/whl/cu126"
)


def main(
    kind: type[AnyFlags], train: Callable[[AnyFlags], None], words: list[str], about: str | None
) -> None:
    """Run a script as a command."""
    with on_signal(stop):
        try:
            args = parse(kind, words, about)
        except SystemExit as refusal:
            if refusal.code:
                sys.stderr.write(translate(words, list(settings(kind()))))
            raise
        if args.threads > 1:
            restart_without_spinning(words)
        if args.device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = (
                ""  # or PyTorch takes GPU memory that it never uses
            )
        try:
            train(args)
        except (UserError, OSError, MemoryError, torch.OutOfMemoryError) as error:
            sys.exit(f"error: {error}")


def restart_without_spinning(words: list[str]) -> None:
    """OpenMP's threads spin while they wait, which ruins a busy machine. It takes other orders
    only from the environment, as it was when PyTorch was imported."""
    is_this_process = sys.orig_argv[-len(words) :] == words
    if is_this_process and "OMP_WAIT_POLICY" not in os.environ:
        environment = os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def set_up(args: AnyFlags) -> tuple[AnyFlags, torch.device]:
    """Check the settings, choose the device and seed the random numbers. The settings that come
    back are the run's own copy."""
    args = keep_stored_settings(args)
    check_ranges(args)
    if args.init_parts and not args.init:
        raise UserError("--init-parts needs --init, to name the run that they come from")
    check_size(args)
    device = choose_device(args.device)
    if device.type == "cuda":
        prepare_gpu(device, tf32=args.precision == "tf32")
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay into slow denormals
    torch.manual_seed(args.seed)
    seed_everything(args.seed)
    say(f"device: {device}")
    return args, device


def check_size(args: Flags) -> None:
    """Enough to catch a typing mistake: the weights and activations of a few layers."""
    width = getattr(args, "hidden_dim", None) or 1
    batch_size = getattr(args, "batch_size", None) or 1
    check_memory(64 * width * (width + batch_size), "lower --hidden-dim or --batch-size")


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    gpus = [f"cuda:{k}" for k in range(torch.cuda.device_count()) if torch.cuda.is_available()]
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not gpus and not hidden and shutil.which("nvidia-smi"):
        say(f"warning: PyTorch {torch.__version__} cannot use this machine's GPU. {OTHER_BUILD}")
    if name == "auto":
        return torch.device("cuda:0" if gpus else "cpu")
    chosen = "cuda:0" if name == "cuda" else name
    if chosen not in gpus:
        choices = " or ".join(["cpu", *gpus])
        raise UserError(f"--device {name} is not available to PyTorch here; use {choices}")
    return torch.device(chosen)


def prepare_gpu(device: torch.device, tf32: bool) -> None:
    try:
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())  # a graph cannot be captured on the default one
        torch.ones(1, device=device).item()
    except RuntimeError as error:  # the card may be too old, or taken
        raise UserError(f"cannot use {device}: {first_line(error)}\n{OTHER_BUILD}") from error
    torch.backends.cudnn.deterministic = True
    torch.backends.cuda.matmul.allow_tf32 = tf32
    torch.backends.cudnn.allow_tf32 = tf32
    warnings.filterwarnings("ignore", ".*(capturable=True|TensorFloat32)")  # both are our choice
