"""Turn a torch.export program into an ONNX model, and run that with onnxruntime."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from onefile_rl.messages import UserError, first_line

OPSET = 18  # the oldest that PyTorch writes directly, so that older runtimes can load the file
INSTEAD = "A .pt2 program would work"


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The ONNX libraries warn of their own internals, and their errors run to pages."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except ModuleNotFoundError as error:
        raise UserError(f"{error}. Run `pip install onnx onnxscript onnxruntime`") from error
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise UserError(f"ONNX fails on it: {first_line(cause)[:200]}. {INSTEAD}") from error
    finally:
        logging.disable(level)


@quietly()
def convert(
    program: torch.export.ExportedProgram, metadata: dict[str, str], labels: list[str]
) -> bytes:
    """The model with its weights. Its output is `action`, since `actions` may be an input. If that
    is the number of one of the `labels`, a further output has the text."""
    states = range(1, len(program.graph_signature.user_outputs))
    converted: Any = torch.onnx.export(
        program,
        output_names=["action", *(f"state_{k}" for k in states)],
        opset_version=OPSET,
        optimize=False,  # it takes a constant near 0 for 0, and a column's unit may be 1e-9
        verbose=False,
    )
    for size in program.range_constraints:  # the batch's is the only one that varies
        converted.rename_axes({str(size): "batch"})
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # notes for debugging, which may have this machine's paths
    converted.model.metadata_props.update(metadata)
    model = converted.model_proto
    if labels:
        add_text(model.graph, labels)
    return model.SerializeToString()


def add_text(graph: Any, labels: list[str]) -> None:
    from onnx import TensorProto, helper

    texts: Any = [label.encode() for label in labels]
    graph.initializer.append(helper.make_tensor("labels", TensorProto.STRING, [len(texts)], texts))
    graph.node.append(helper.make_node("Gather", ["labels", "action"], ["label"]))
    graph.output.append(helper.make_tensor_value_info("label", TensorProto.STRING, ["batch"]))


class Session:
    """A model in onnxruntime, to be called as a program is."""

    @quietly()
    def __init__(self, model: bytes) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it would report to its makers
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # fatal errors only; the others are raised
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    @quietly()
    def __call__(self, *inputs: Tensor) -> Tensor:
        pairs = zip(self.session.get_inputs(), inputs, strict=True)
        feed = {port.name: x.numpy().astype(type_of(port)) for port, x in pairs}
        return torch.from_numpy(self.session.run(None, feed)[0])

    def signature(self) -> str:
        """Such as `obs float32 [batch, 11] -> action float32 [batch, 3]`."""
        inputs = ", ".join(map(describe, self.session.get_inputs()))
        outputs = ", ".join(map(describe, self.session.get_outputs()))
        return f"{inputs} -> {outputs}"


def type_of(port: Any) -> str:
    """NumPy's name for the type of an input or an output."""
    name = port.type.removeprefix("tensor(").removesuffix(")")
    return {"float": "float32", "double": "float64"}.get(name, name)


def describe(port: Any) -> str:
    return f"{port.name} {type_of(port)} [{', '.join(map(str, port.shape))}]"
