"""A classifier or a table model as one ONNX graph, with all its arithmetic inside."""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.errors import TrainerError, require
from trainer.predict.export.exporter import ONNX_FILE, Exporter, OnnxInputs, prepend_nodes
from trainer.process.host import quiet_logger

_OPSET = 20
_LARGEST_FILE = 1 << 30
"""Larger weights go into a file beside the graph, since one ONNX file cannot pass 2 GB."""


def require_libraries() -> None:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require(module, "onnx", "--format onnx")


class _Whole(nn.Module):
    """From the module's arguments to probabilities, or to a value in the label's units."""

    def __init__(self, predictor: Any) -> None:
        super().__init__()
        self.module, self._value = predictor.module.float(), predictor.value
        self._is_multi_label = predictor.is_multi_label

    def forward(self, *arguments: Tensor) -> Tensor:
        output = self.module(*arguments)
        if self._value:
            return output[:, 0].double() * self._value.std + self._value.mean
        return output.sigmoid() if self._is_multi_label else output.softmax(1)


def write(exporter: Exporter, predictor: Any, inputs: list[Any], folder: Path, dtype: str | None) -> None:
    """The predictor is used up."""
    import onnx

    if hasattr(predictor.model, "peft_config"):
        predictor = predictor.merged()
    model = _traced(predictor, predictor.as_one_batch(inputs), exporter.onnx_inputs(predictor))
    if dtype:
        _store_in_bf16(model.graph)
    exporter.complete_onnx(model, predictor)
    if predictor.classes:
        onnx.helper.set_model_props(model, {"classes": json.dumps(predictor.classes)})
    is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _LARGEST_FILE
    onnx.save(model, folder / ONNX_FILE, save_as_external_data=is_large, location=f"{ONNX_FILE}.data")


def _traced(predictor: Any, arguments: tuple[Tensor, ...], inputs: OnnxInputs) -> Any:
    quiet_logger("torch.onnx")
    try:
        with warnings.catch_warnings(action="ignore"):  # of the exporter's own internals
            program: Any = torch.onnx.export(
                _Whole(predictor).eval(),
                arguments,
                input_names=inputs.names,
                output_names=["probabilities" if predictor.classes else "value"],
                dynamic_shapes=((inputs.free_sizes,) * len(arguments),),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise TrainerError(f"torch cannot write this model as ONNX: {cause} Try another --format") from error
    model = program.model_proto
    for part in (*model.graph.node, *model.graph.value_info, *model.graph.input, *model.graph.output, model.graph):
        del part.metadata_props[:]  # stack traces, with the paths of this machine
    return model


def _store_in_bf16(graph: Any) -> None:
    """The file halves, and the graph widens them again, since few runtimes compute in bf16."""
    import onnx

    casts = []
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and sum(size > 1 for size in tensor.dims) > 1:
            name, values = tensor.name, torch.tensor(onnx.numpy_helper.to_array(tensor)).bfloat16()
            raw = values.view(torch.int16).numpy().tobytes()
            tensor.CopyFrom(onnx.helper.make_tensor(f"{name}.bf16", onnx.TensorProto.BFLOAT16, values.shape, raw, True))
            casts.append(onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT))
    prepend_nodes(graph, casts)


def outputs(exporter: Exporter, predictor: Any, inputs: list[Any], folder: Path) -> Tensor:
    """In batches of other sizes than the one that was traced."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(folder / ONNX_FILE, providers=["CPUExecutionProvider"])
    feeds = (exporter.onnx_feed(predictor, batch, folder) for batch in (inputs[:1], inputs[1:]))
    found = torch.from_numpy(np.concatenate([session.run(None, feed)[0] for feed in feeds]))
    return found if predictor.classes else ((found - predictor.value.mean) / predictor.value.std).float()[:, None]
